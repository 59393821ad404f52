"""The refusals of runs and lessons."""

from functools import partial

from growkit.errors import GrowkitError
from growkit.limits import refusing_if_out_of_memory

naming_lack_of_memory = partial(refusing_if_out_of_memory, "use a smaller model, or smaller images")


class ConfigError(GrowkitError, ValueError):
    """A setting is unknown, of the wrong kind, or at odds with another."""


class DataError(GrowkitError):
    """The data is missing or can't be read."""


class RunError(GrowkitError):
    """A run folder can't be used, or a run can't go on."""


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""
