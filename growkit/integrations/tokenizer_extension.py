"""Plan new tokens for a tokenizer, and check them on a copy before anything changes."""

import inspect
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

from growkit.errors import Attempt, RequestError, some
from growkit.integrations import tokenizer_words as words
from growkit.integrations.libraries import is_from, optional
from growkit.integrations.tokenizer_words import is_letter, is_word
from growkit.integrations.tokenizers import backend_of, copy_of, id_count
from growkit.integrations.transformers import offline, quietly


@dataclass
class Extension:
    """New tokens for one tokenizer, which has not changed yet."""

    # The first new id. Placeholders fill the gap before it, if there is one.
    first: int
    # For each new id in turn, the old tokens that its text was cut into.
    pieces: list[list[int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The ids of the added tokens, and of the new entries of the vocabulary.
    added: dict[str, int] = field(default_factory=dict)
    entries: dict[str, int] = field(default_factory=dict)
    # The backend's new JSON, if added tokens alone don't do.
    state: str | None = None

    @property
    def ids(self) -> range:
        return range(self.first, self.first + len(self.pieces))

    def apply(self, tokenizer: Any) -> None:
        """Extend the tokenizer itself."""
        if self.state is not None:
            backend = backend_of(tokenizer)
            own = json.loads(backend.to_str())
            state = json.loads(self.state) | {key: own[key] for key in ("padding", "truncation")}
            backend.__setstate__(json.dumps(state).encode())
            if _rebuilds_its_backend(tokenizer):
                for name in ("model_input_names", "padding_side", "truncation_side"):
                    tokenizer.init_kwargs[name] = getattr(tokenizer, name)
                # The plain class would not know these for paths, and would save them.
                for name in tokenizer.vocab_files_names:
                    tokenizer.init_kwargs.pop(name, None)
                tokenizer.__class__ = optional("transformers").TokenizersBackend
        token = optional("tokenizers").AddedToken
        tokenizer.add_tokens(
            [
                token(text, single_word=is_word(text), normalized=is_word(text), special=index < self.first)
                for text, index in self.added.items()
            ]
        )


def _rebuilds_its_backend(tokenizer: Any) -> bool:
    """Whether loading takes only the vocabulary from tokenizer.json, and the rest from the class's code."""
    if not is_from(tokenizer, "transformers"):
        return False
    return type(tokenizer) is not optional("transformers").TokenizersBackend and "__init__" in vars(
        type(tokenizer)
    )


def _may_edit(tokenizer: Any) -> bool:
    """Whether edits of the backend can last: its class loads them, or differs in no way that it needs."""
    if backend_of(tokenizer) is None or not _rebuilds_its_backend(tokenizer):
        return backend_of(tokenizer) is not None
    plain, kind = optional("transformers").TokenizersBackend, type(tokenizer)
    methods = (name for name, _ in inspect.getmembers(plain, inspect.isfunction) if name != "__init__")
    return all(getattr(kind, name) is getattr(plain, name) for name in methods)


def extension_for(tokenizer: Any, tokens: Sequence[str], first: int, config: Any = None) -> Extension:
    """Find a way to add the tokens from id `first` on, and try it on a copy. `config` is the model's."""
    with quietly():
        old, failures = _Tokenizer(copy_of(tokenizer)), list[list[str]]()
        for backend in (backend_of(tokenizer), None) if _may_edit(tokenizer) else (None,):
            extension, new_tokens = _planned(old, tokens, first, backend)
            with Attempt("extending the tokenizer") as attempt:
                extension.apply(extended := copy_of(old.tokenizer))
                new = _Tokenizer(extended if extension.state is None else _reloaded(extended, config))
                if not (faults := list(_faults(old, new, extension, new_tokens))):
                    extension.notes += _notes(old, new, new_tokens)
                    return extension
            failures.append([attempt.error] * (len(tokens) + 1) if attempt.error else faults)
            if extension.state is None:
                break
    fewest = min(failures, key=len)
    faults = list(dict.fromkeys(fewest))
    raise RequestError(f"{type(tokenizer).__name__} can't take these tokens as they are: {some(faults, 3)}")


class _Tokenizer:
    """What planning and checking ask of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.backend, self.vocabulary = (
            tokenizer,
            backend_of(tokenizer),
            tokenizer.get_vocab(),
        )
        name = getattr(self.backend and self.backend.model, "unk_token", None)
        self.unknown = {tokenizer.unk_token_id, self.vocabulary.get(name)}

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def key(self, text: str) -> str:
        """The same for texts that the tokenizer can't tell apart, as in upper and lower case."""
        text = words.normalized(self.backend, text) if self.backend else text
        return (text.lower() if getattr(self.tokenizer, "do_lower_case", False) else text).strip()

    def keeps(self, text: str) -> bool:
        return self.key(self.decode(self.encode(text))) == self.key(text)

    def has(self, text: str) -> bool:
        return len(self.encode(text)) == 1 and self.keeps(text)

    def telling(self, ids: list[int]) -> list[int]:
        """The pieces without those that say nothing of the text: the unknown token, and a lone space."""
        known = [index for index in ids if index not in self.unknown]
        return [index for index in known if self.decode([index]).strip()] or known


def _planned(old: _Tokenizer, tokens: Sequence[str], first: int, backend: Any) -> tuple[Extension, list[str]]:
    """Number the tokens in their order, with the second spellings of words after them. Say which are new.

    Without a `backend` to edit, all of them become added tokens.
    """
    new: dict[str, tuple[str, list[str]]] = {}
    existing = []
    for token in dict.fromkeys(tokens):
        spelled = words.spellings(backend, token) if backend else []
        # As an added token, a word that has an entry with its space would take two tokens in place of one.
        forms = [token, f" {token}"] if is_word(token) and not spelled else [token]
        if any(map(old.has, forms)) or (spelled or [token])[0] in old.vocabulary:
            existing.append(token)
        else:
            new.setdefault(old.key(token) if is_word(token) else token, (token, spelled))
    extension = Extension(first)
    if existing:
        extension.notes.append(f"the tokenizer has these already: {some(list(map(repr, existing)), 50)}")
    gap = range(id_count(old.tokenizer), first) if new else ()
    extension.added = {f"<|reserved_{index}|>": index for index in gap}
    later = [("", [entry]) for _, spelled in new.values() for entry in spelled[1:]]
    for token, spelled in (*new.values(), *later):
        if not spelled:
            extension.added[token] = extension.ids.stop
            extension.pieces.append(old.telling(old.encode(token)))
        elif spelled[0] not in old.vocabulary and spelled[0] not in extension.entries:
            extension.entries[spelled[0]] = extension.ids.stop
            extension.pieces.append(old.telling(words.pieces(old.backend, spelled[:1])))
    if later:
        extension.notes.append(f"{len(later)} word(s) got two ids: with a space before them, and without")
    # Where ids have gaps, an added token would get one that is taken.
    has_gaps = len(old.vocabulary) < id_count(old.tokenizer)
    if extension.entries or (
        backend and any(has_gaps or words.is_garbled(backend, t) for t in extension.added)
    ):
        extension.state = words.with_entries(backend, extension.entries, extension.added)
    return extension, [token for token, _ in new.values()]


def _reloaded(tokenizer: Any, config: Any) -> Any:
    """The tokenizer as it comes back from a folder. For some models, transformers insists on a class."""
    transformers = optional("transformers")
    config = config if is_from(config, "transformers") else transformers.PreTrainedConfig()
    with TemporaryDirectory() as folder, offline():
        tokenizer.save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _faults(old: _Tokenizer, new: _Tokenizer, extension: Extension, tokens: list[str]) -> Iterator[str]:
    """Say where the extended tokenizer breaks a promise."""
    if old.vocabulary.items() - new.vocabulary.items() or (
        tokens and id_count(new.tokenizer) != extension.ids.stop
    ):
        yield "its ids would shift"
    others = words.unmerged_texts(old.backend) if extension.entries else []
    for token in tokens:
        ids, ending = new.encode(token), f"{token}-"
        longer = [token[0] + token] * is_letter(token[0]) + [token + token[-1]] * is_letter(token[-1])
        if len(ids) != 1 or ids[0] not in extension.ids:
            yield f"{token!r:.40} would not be one token"
        elif not new.keeps(token):
            yield f"{token!r:.40} would decode as {new.decode(ids)!r:.40}"
        elif is_word(token):
            spaces = [each.decode(each.encode(ending)).count(" ") for each in (old, new)]
            if not new.keeps(f"{token} {token}") or spaces[1] > spaces[0]:
                yield f"{token!r:.40} would lose or gain spaces"
            elif any(ids[0] in new.encode(word) for word in longer):
                yield f"{token!r:.40} would cut up longer words"
            others += longer
    for text in ("It's 12.5 km,  to the café.\n", *others):
        before, after = (each.tokenizer.encode(text) for each in (old, new))
        if before != after and not any(index in extension.ids for index in after):
            yield f"{text!r:.40} would be tokenized in another way"


def _notes(old: _Tokenizer, new: _Tokenizer, tokens: list[str]) -> Iterator[str]:
    if type(new.tokenizer) is not type(old.tokenizer):
        yield f"the tokenizer is now a {type(new.tokenizer).__name__}, since its class can't load whole words"
    if apart := [t for t in tokens if is_word(t) and len(new.encode(f"{t} {t}")) > 2]:
        yield f"the space before these words stays a token of its own: {some(list(map(repr, apart)))}"


def pieces_of(tokenizer: Any, ids: range) -> list[list[int]]:
    """For tokens that were added before, what their text is cut into without them, if that is known."""
    if not ids or (backend := backend_of(tokenizer)) is None:
        return [[] for _ in ids]
    return [words.pieces(backend, words.chunks(backend, backend.id_to_token(index) or "")) for index in ids]
