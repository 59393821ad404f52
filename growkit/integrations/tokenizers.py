"""Open and write the tokenizers of transformers and of the tokenizers library."""

import copy
import json
from pathlib import Path
from typing import Any

from growkit.errors import Attempt, CheckpointError, RequestError, refusing, some
from growkit.integrations.libraries import is_from, optional
from growkit.integrations.transformers import has_config, quietly

# Beside tokenizer.json, these list the vocabulary for other programs.
_VOCABULARIES = ("vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json")
_FILES = ("tokenizer.json", "tokenizer_config.json", *_VOCABULARIES)


def has_tokenizer(folder: Path) -> bool:
    """transformers makes an empty tokenizer of a folder that has only a config, so look for its files."""
    return any(any(folder.glob(pattern)) for pattern in _FILES)


def open_tokenizer(name: str | Path) -> Any:
    """Load the tokenizer of a folder, a tokenizer.json or a hub id. No code of theirs runs."""
    transformers, path = optional("transformers"), Path(name)
    if path.is_dir() and not has_tokenizer(path):
        raise RequestError(f"{name} has no tokenizer")
    with refusing(RequestError, f"can't load the tokenizer of {name}"), quietly():
        if path.is_file():
            return transformers.TokenizersBackend(tokenizer_file=str(path))
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def tokenizer_in(value: Any) -> Any:
    """Return the value, or a processor's tokenizer. Refuses what is neither."""
    tokenizer = getattr(value, "tokenizer", value) if not hasattr(value, "add_tokens") else value
    is_known = is_from(tokenizer, "transformers") or is_from(tokenizer, "tokenizers")
    if not (is_known and hasattr(tokenizer, "add_tokens")):
        raise RequestError(f"tokenizer must be one of transformers or tokenizers; got {value!r:.60}")
    return tokenizer


def backend_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that does the work, or None for one that is written in Python."""
    if is_from(tokenizer, "transformers"):
        return getattr(tokenizer, "backend_tokenizer", None)
    return getattr(tokenizer, "_tokenizer", tokenizer)


def copy_of(tokenizer: Any) -> Any:
    """Return a copy, as a tokenizer of transformers."""
    if is_from(tokenizer, "transformers"):
        return copy.deepcopy(tokenizer)
    # transformers would add a padding token that the vocabulary lacks.
    (backend := copy.deepcopy(backend_of(tokenizer))).no_padding()
    return optional("transformers").TokenizersBackend(tokenizer_object=backend)


def id_count(tokenizer: Any) -> int:
    """One more than the highest id."""
    return int(max(tokenizer.get_vocab().values(), default=-1)) + 1


def base_count(tokenizer: Any) -> int:
    """The number of tokens without those that were added later, for which a model may have no rows."""
    backend = backend_of(tokenizer)
    return int(backend.get_vocab_size(with_added_tokens=False) if backend else tokenizer.vocab_size)


def write_tokenizer(tokenizer: Any, folder: Path, has_new_entries: bool) -> list[str]:
    """Write the tokenizer over a copy of its old files, remove those that are now wrong, and return notes."""
    stale = [file for name in _VOCABULARIES for file in sorted(folder.glob(name))] if has_new_entries else []
    with refusing(CheckpointError, "can't write the tokenizer"), quietly():
        for file in stale:
            file.unlink()
        if (listed := folder / "added_tokens.json").exists():
            listed.write_text(json.dumps(tokenizer.get_added_vocab(), indent=2))
        # A template stays where it was: in a file of its own it would pass for the processor's too.
        tokenizer.save_pretrained(folder, save_jinja_files=(folder / "chat_template.jinja").exists())
    left = [file.name for file in stale if not file.exists()]
    return [f"left out, since tokenizer.json alone has the new words: {some(left)}"] * bool(left)


def token_weights(model: Any) -> tuple[Any, Any]:
    """The embedding's weight and the head's, as far as a transformers model names them."""
    if has_config(model):
        with Attempt("finding the embeddings"):
            return model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
    return None, None
