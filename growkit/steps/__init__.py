"""The kinds of growth. Each public file here defines one `Step`, and nothing else has to know of it."""

from importlib import import_module

from growkit.options import STRATEGIES
from growkit.steps._step import KINDS, Step, decode_step, kind_of
from growkit.steps._trial import Growth, Trial

__all__ = ["KINDS", "Growth", "Step", "Trial", "decode_step", "kind_of"]

for _name in STRATEGIES:
    import_module(f"{__name__}.{_name}")
