"""The kinds of growth. Each public file here defines a `Step` and its `Plan`."""

import pkgutil
from importlib import import_module

from growkit.steps._plan import PLANS, Plan, decode_plan
from growkit.steps._step import STEPS, Step
from growkit.steps._trial import Proof, Trial

__all__ = ["PLANS", "STEPS", "Plan", "Proof", "Step", "Trial", "decode_plan"]

for _file in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_file.name}")
