"""The refusals of runs and lessons."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from growkit.errors import GrowkitError


class ConfigError(GrowkitError, ValueError):
    """A setting is unknown, of the wrong kind, or at odds with another."""


class DataError(GrowkitError):
    """The data is missing or can't be read."""


class RunError(GrowkitError):
    """A run folder can't be used, or a run can't go on."""


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a failed allocation."""
    if error is None:
        return False
    is_torchs = isinstance(error, RuntimeError) and re.search(
        "allocate memory|out of memory|bad_alloc", str(error)
    )
    return isinstance(error, MemoryError) or bool(is_torchs) or is_out_of_memory(error.__cause__)


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """Say that the memory ran out, whatever the failed step would have blamed."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("the memory ran out; free some, or use a smaller model or smaller images") from error
