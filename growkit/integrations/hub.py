"""The files of a model's folder, and how to fetch them from the Hugging Face hub."""

import glob
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from growkit.errors import CheckpointError, first_line, refusing
from growkit.integrations.libraries import optional
from growkit.store.files import PICKLE_SUFFIXES

OWN_WEIGHTS = "growkit.safetensors"
# In the order in which the libraries look for them. A variant, such as model.fp16.safetensors, is not here.
WEIGHTS = (
    OWN_WEIGHTS,
    *(
        name + index
        for name in (
            "model.safetensors",
            "diffusion_pytorch_model.safetensors",
            "pytorch_model.bin",
            "diffusion_pytorch_model.bin",
        )
        for index in ("", ".index.json")
    ),
)
TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json tokenizer.*.json tokenizer.model* special_tokens_map.json
    added_tokens.json vocab.json vocab.txt vocab-???.json target_vocab.json entity_vocab.json merges.txt
    dict.txt bpe.codes spiece.model sentencepiece*.model spm*.model *.spm *.tiktoken *.tokenizer tekken.json
    normalizer.json emoji.json byte_maps.json word_shape.json word_pronunciation.json chat_template.json
    chat_template.jinja
    """.split()  # noqa: SIM905
# What loaders read beside the weights and the config, and what a licence obliges a copy to have.
MODEL_FILES = (
    *TOKENIZER_FILES,
    *"""
    generation_config.json preprocessor_config.json processor_config.json video_preprocessor_config.json
    audio_tokenizer_config.json modules.json sentence_*_config.json config_sentence_transformers.json
    alphabet.json README.md LICEN[CS]E* Licen[cs]e* licen[cs]e* NOTICE* Notice* COPYING* USE_POLICY*
    .gitattributes
    """.split(),  # noqa: SIM905
)
# Of the layers that sentence-transformers runs after the model, each in a numbered folder.
MODULE_FILES = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin", *TOKENIZER_FILES)
# Subfolders that belong to the model, each with the files in it that do. A tokenizer of sound has weights.
MODEL_FOLDERS = {
    "additional_chat_templates": ["*.jinja"],
    "*tokenizer": MODULE_FILES,
    "language_model": ["attrs.json", "unigrams.txt", "*.arpa", "*gram*.bin"],
}
LABEL_FILES = [
    f"*{word}*.{suffix}"
    for word in ("label", "class", "synset", "categor")
    for suffix in ("txt", "names", "json")
]
_FETCHED = (
    *MODEL_FILES,
    *LABEL_FILES,
    *(f"{folder}/{name}" for folder, names in MODEL_FOLDERS.items() for name in names),
    *(f"[0-9]*_*/{name}" for name in MODULE_FILES),
    *("config.json", "model_index.json", "*.index.json", "growkit*.json", OWN_WEIGHTS, "*.py", "*.model"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
)
# Other forms of the same weights, what training left, and data.
_NOT_FETCHED = ("onnx", "openvino", "coreml", "original", "checkpoint-*", "runs", "wandb", "data")
_ID = re.compile(
    r"(?P<scheme>hf://)?(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>refs/\w+/[\w.-]+|[\w.-]+))?"
    r"(?P<inside>(/\w[\w.-]*)*)",
    re.ASCII,
)


def weights_names(settings: dict[str, Any]) -> Sequence[str]:
    """The names under which a folder with this config may have its weights, the preferred one first."""
    stated = settings.get("transformers_weights")
    return [stated] if isinstance(stated, str) and Path(stated).name == stated else WEIGHTS


def _is_file_name(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".json", *PICKLE_SUFFIXES))


def is_hub_id(name: str) -> bool:
    """Whether a name that is no file or folder could be a model on the hub, and not a mistyped path."""
    if not (match := _ID.fullmatch(name)):
        return False
    owner, slash, _ = name.partition("/")
    return bool(match["scheme"]) or not (_is_file_name(name) or (slash and Path(owner).exists()))


def download(name: str, *, weights: bool = True) -> Path:
    """Fetch `owner/model[@revision][/subfolder][/file]`, and return its weights file or index of shards.

    Only one set of weights is fetched. Without `weights` only the config is, and the folder is returned.
    """
    match = _ID.fullmatch(name)
    assert match is not None
    inside = Path(match["inside"].lstrip("/"))
    subfolder, file = (inside.parent, inside.name) if _is_file_name(inside.name) else (inside, None)

    def fetch(patterns: Sequence[str]) -> Path:
        allowed = [(subfolder / pattern).as_posix() for pattern in patterns]
        ignored = [(subfolder / folder / "*").as_posix() for folder in _NOT_FETCHED]
        return _snapshot(name, match["repository"], match["revision"], allowed, ignored) / subfolder

    folder = fetch(_FETCHED if weights else ["config.json"])
    if not weights or (not file and (folder / "model_index.json").is_file()):
        return folder
    with refusing(CheckpointError, f"the config or an index of {name} is damaged"):
        config = folder / "config.json"
        candidates = (
            [file] if file else weights_names(json.loads(config.read_bytes()) if config.exists() else {})
        )
        for candidate in candidates:
            needed = [candidate]
            if file or not (candidate.endswith(".json") or candidate == OWN_WEIGHTS):
                fetch([candidate, "config.json"])  # The client warns if it finds nothing at all.
            if candidate.endswith(".json") and (folder / candidate).is_file():
                needed = sorted(set(json.loads((folder / candidate).read_bytes())["weight_map"].values()))
                fetch([glob.escape(shard) for shard in needed])
            if all((folder / each).is_file() for each in needed):
                return folder / candidate
    raise CheckpointError(
        f"{name} has no {file or 'weights'} on the hub, or in the cache while the hub is out of reach; "
        f"name a subfolder or a variant as in hf://{match['repository']}/model.fp16.safetensors"
    )


def _snapshot(
    name: str, repository: str, revision: str | None, allowed: list[str], ignored: list[str]
) -> Path:
    hub = optional("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(
                repository, revision=revision, allow_patterns=allowed, ignore_patterns=ignored
            )
        )
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        # Offline, the cache has only the files that some loader has needed, and those may well do.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        if any(isinstance(cause, hub.errors.GatedRepoError) for cause in (error, error.__cause__)):
            raise CheckpointError(
                f"{name} is gated: accept its terms on its page on the hub, and log in with `hf auth login`"
            ) from error
        if isinstance(error, hub.errors.RevisionNotFoundError):
            reason = f"the hub has no revision {revision} of {repository}"
        elif isinstance(error, hub.errors.RepositoryNotFoundError | hub.errors.HFValidationError):
            reason = "the hub has no such model that you may read"
        else:
            reason = f"fetching it from the hub failed ({first_line(error)})"
        raise CheckpointError(f"{name} is not a file or folder, and {reason}") from error
