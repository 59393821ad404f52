"""Everything that growkit refuses is one of these, and a refusal changes nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

logger = logging.getLogger("growkit")


class GrowkitError(Exception):
    """Base class of every refusal."""


class RequestError(GrowkitError, ValueError):
    """The arguments ask for something that makes no sense."""


class TraceError(GrowkitError):
    """The model does not run on the example inputs."""


class NothingToGrowError(GrowkitError):
    """Every group is held."""


class UnreachableError(GrowkitError):
    """No growth leads to the target's shape."""


class VerificationError(GrowkitError):
    """The grown model does not compute what the original does."""


class CheckpointError(GrowkitError):
    """A file can't be read or written, or does not fit its architecture."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def some(names: list[str], limit: int = 4) -> str:
    """The first few names of a list that may be long."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


@contextmanager
def refusing(kind: type[GrowkitError], text: str) -> Iterator[None]:
    """For code that is not ours, and may raise anything: its failure becomes a refusal that quotes it."""
    try:
        yield
    except GrowkitError:
        raise
    except Exception as error:
        raise kind(f"{text} ({first_line(error)})") from error


class Attempt:
    """For code that is not ours, whose failure is an answer. The cause goes to the log, and to `error`."""

    def __init__(self, what: str, passing: type[Exception] | tuple[()] = ()) -> None:
        """Errors of the kind `passing` are raised as usual."""
        self.what, self.passing, self.error = what, passing, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, self.passing):
            return False
        if isinstance(error, Exception):
            self.error = first_line(error)
            logger.debug("%s failed", self.what, exc_info=error)
        return isinstance(error, Exception)
