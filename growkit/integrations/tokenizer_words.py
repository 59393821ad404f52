"""Put whole words into the vocabulary of a `tokenizers.Tokenizer`, by editing its JSON.

An added token can't be a word there: it leaves the space before it as a token of its own, or loses that, and
SentencePiece gains a space after it. An entry of the vocabulary includes the space. So that only the whole
word becomes that entry, BPE looks each word up before it merges, and Unigram sees a mark at the word's end.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

_SPACE = "\u2581"
# A code point that Unicode keeps free for a program's own use, so that no text has it.
_END = "\ufdd0"
# No piece is as unlikely, so Unigram never picks an added token out of other text.
_NEVER = -1e4
_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def is_word(text: str) -> bool:
    """Whether a token has to stand alone. Markers such as <tool> don't, nor do scripts without spaces."""
    ends = text[0], text[-1]
    return any(is_letter(end) and not unicodedata.name(end, "").startswith(_WITHOUT_SPACES) for end in ends)


def normalized(backend: Any, text: str) -> str:
    return backend.normalizer.normalize_str(text) if backend.normalizer else text


def chunks(backend: Any, text: str) -> list[str]:
    """The parts of a text that the tokenizer's model sees one at a time."""
    text = normalized(backend, text)
    return (
        [chunk for chunk, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        if backend.pre_tokenizer
        else [text]
    )


def spellings(backend: Any, word: str) -> list[str]:
    """The entries that a word needs: as it stands alone, then after a space. None if it can't be one."""
    kind, alone, spaced = type(backend.model).__name__, chunks(backend, word), chunks(backend, f"a {word}")
    is_unigram = kind == "Unigram"
    if not (is_word(word) and kind == "BPE") and not (is_unigram and (is_word(word) or is_letter(word[0]))):
        return []
    found = [*alone, "".join(spaced).removeprefix("".join(chunks(backend, "a")))]
    if len(alone) != 1 or not spaced[-1].endswith(found[-1]):
        return []
    if is_unigram and not (
        is_word(word) and chunks(backend, word)[0].startswith(_SPACE) and _always_spaces(backend)
    ):
        found.append(found[0].removeprefix(_SPACE))
    return [entry + _END * (is_unigram and is_word(word)) for entry in dict.fromkeys(found)]


def _always_spaces(backend: Any) -> bool:
    """Whether a word gets its leading space after a special token too."""
    return '"first"' not in backend.pre_tokenizer.__getstate__().decode() if backend.pre_tokenizer else True


def pieces(backend: Any, entries: Iterable[str]) -> list[int]:
    """The ids that the tokenizer's model cuts these chunks or entries into."""
    return [token.id for entry in entries for token in backend.model.tokenize(entry.removesuffix(_END))]


def unmerged_texts(backend: Any) -> list[str]:
    """The texts of entries that BPE's merges don't lead to. Looking words up first could change these."""
    if type(backend.model).__name__ != "BPE":
        return []
    entries = backend.get_vocab(with_added_tokens=False).items()
    return [backend.decode([index]) for entry, index in entries if pieces(backend, [entry]) != [index]]


def with_entries(backend: Any, words: Mapping[str, int], added: Mapping[str, int]) -> str:
    """Return the tokenizer's JSON with these entries for `words`, and with room for the `added` tokens."""
    state = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    model = state["model"]
    # An added token that is no entry would be numbered anew, after the last one.
    others = {token["content"]: token["id"] for token in state["added_tokens"]} | dict(added)
    if model["type"] == "Unigram":
        entries = {index: [entry, _NEVER] for entry, index in others.items()}
        entries |= {index: [entry, 0.0] for entry, index in words.items()}
        model["vocab"] += [entries[index] for index in range(len(model["vocab"]), max(entries) + 1)]
        if marked := [entry.removeprefix(_SPACE)[:-1] for entry in words if entry.endswith(_END)]:
            mark = _replace(rf"(?<![^\s{_SPACE}]){_any_of(marked)}(?![\w{_END}])\K", _END)
            state["normalizer"] = _sequence("normalizers", state["normalizer"], mark)
            state["decoder"] = state["decoder"] and _sequence(
                "decoders", _replace(_END, ""), state["decoder"]
            )
    else:
        model["vocab"] = others | model["vocab"] | dict(words)
        model |= {"ignore_merges": True} if words else {}
        if words and len(chunks(backend, "a, a")) < 3:
            # SentencePiece leaves punctuation with its word, or does not split at all.
            pattern = {"Regex": rf"(?:(?<![\w{_SPACE}])|(?={_SPACE})){_any_of(words)}(?!\w)"}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            state["pre_tokenizer"] = _sequence("pretokenizers", state["pre_tokenizer"], split)
    if repairs := [_replace(rf"\A{re.escape(t)}\z", _as_bytes(t)) for t in added if is_garbled(backend, t)]:
        state["decoder"] = _sequence("decoders", *repairs, state["decoder"])
    return json.dumps(state)


def is_garbled(backend: Any, token: str) -> bool:
    """Whether a byte-level decoder would take the letters of an added token, such as é, for single bytes."""
    decoder = backend.decoder
    is_byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
    return is_byte_level and not token.isascii() and decoder.decode([token]) != token


def _as_bytes(token: str) -> str:
    from tokenizers.pre_tokenizers import ByteLevel

    return str(ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(token)[0][0])


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _sequence(key: str, *parts: Any) -> dict[str, Any]:
    return {"type": "Sequence", key: [each for part in parts if part for each in part.get(key, [part])]}


def _any_of(texts: Iterable[str], depth: int = 3) -> str:
    """A pattern that prefers the longest of the texts. It branches on their first letters, to stay fast."""
    if not depth:
        return f"(?:{'|'.join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text))))})"
    groups = groupby(sorted(set(texts), reverse=True), lambda text: text[:1])
    branches = (
        first and re.escape(first) + _any_of([t[1:] for t in group], depth - 1) for first, group in groups
    )
    return f"(?:{'|'.join(branches)})"
