"""The glob patterns with which users name layers."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from growkit.errors import RequestError


def matches(pattern: str, layer: str) -> bool:
    """Whether the pattern names the layer, or a module that the layer lies in."""
    return fnmatchcase(layer, pattern) or fnmatchcase(layer, f"{pattern}.*")


def matching(patterns: Sequence[str], layers: Iterable[str]) -> set[str]:
    """The layers that match any of the patterns. A pattern that matches none is refused."""
    names, found = list(layers), set()
    for pattern in patterns:
        if not (own := {name for name in names if matches(pattern, name)}):
            close = get_close_matches(pattern, names, n=1)
            raise RequestError(
                f"no layer matches {pattern!r}" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        found |= own
    return found
