"""The refusals of a run."""

from growkit.errors import GrowkitError


class ConfigError(GrowkitError, ValueError):
    """A setting is unknown, of the wrong kind, or at odds with another."""


class DataError(GrowkitError):
    """The data is missing or can't be read."""


class RunError(GrowkitError):
    """A run folder can't be used, or a run can't go on."""


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""
