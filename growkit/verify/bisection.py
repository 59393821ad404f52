"""Find the parts of a growth that make it fail."""

from collections.abc import Callable, Sequence
from typing import Any


def find_faults(candidates: Sequence[Any], passes: Callable[[list[Any]], bool]) -> list[Any]:
    """Find, by bisection, the candidates that can't join the others. All together are known to fail."""
    good: list[Any] = []
    faults: list[Any] = []

    def sift(part: list[Any], known_to_fail: bool) -> bool:
        if not known_to_fail and passes(good + part):
            good.extend(part)
            return True
        if len(part) <= 1:
            faults.extend(part)
        else:
            sift(part[len(part) // 2 :], sift(part[: len(part) // 2], False))
        return False

    sift(list(candidates), True)
    return faults
