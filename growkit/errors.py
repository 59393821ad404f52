"""Everything that growkit refuses is one of these, and a refusal changes nothing."""


class GrowkitError(Exception):
    """Base class of every refusal."""


class RequestError(GrowkitError, ValueError):
    """The arguments ask for something that makes no sense."""


class TraceError(GrowkitError):
    """The model does not run on the example inputs."""


class NothingToGrowError(GrowkitError):
    """Every group is held."""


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
