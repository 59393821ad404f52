"""Grow a trained PyTorch model: same class, same function, new parts that learn."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from growkit.errors import GrowkitError

if TYPE_CHECKING:
    from growkit.api.carry import carry
    from growkit.api.experts import admit_experts, balancing_loss
    from growkit.api.freezing import freeze_old, new_entries, unfreeze
    from growkit.api.grow import deepen, expand, grow, report
    from growkit.api.schedule import GrowthSchedule
    from growkit.api.storage import load, save
    from growkit.couple.custom import register_rule
    from growkit.pipeline.analysis import analyze
    from growkit.sparse.projected import ProjectedSparseGrow
    from growkit.sparse.routed import RoutedSparseGrow
    from growkit.sparse.sparsegrow import SparseGrow
    from growkit.steps.deepen import Deepen
    from growkit.steps.experts import Experts
    from growkit.steps.like import Like
    from growkit.steps.tokens import Tokens
    from growkit.steps.widen import Widen
    from growkit.trace.example import Example

__all__ = [
    "Deepen",
    "Example",
    "Experts",
    "GrowkitError",
    "GrowthSchedule",
    "Like",
    "ProjectedSparseGrow",
    "RoutedSparseGrow",
    "SparseGrow",
    "Tokens",
    "Widen",
    "admit_experts",
    "analyze",
    "balancing_loss",
    "carry",
    "deepen",
    "expand",
    "freeze_old",
    "grow",
    "load",
    "new_entries",
    "register_rule",
    "report",
    "save",
    "unfreeze",
]

# Imported on first use, so that `growkit --help` does not wait for torch.
_HOMES = {
    "Deepen": "steps.deepen",
    "Example": "trace.example",
    "Experts": "steps.experts",
    "GrowthSchedule": "api.schedule",
    "Like": "steps.like",
    "ProjectedSparseGrow": "sparse.projected",
    "RoutedSparseGrow": "sparse.routed",
    "SparseGrow": "sparse.sparsegrow",
    "Tokens": "steps.tokens",
    "Widen": "steps.widen",
    "admit_experts": "api.experts",
    "analyze": "pipeline.analysis",
    "balancing_loss": "api.experts",
    "carry": "api.carry",
    "deepen": "api.grow",
    "freeze_old": "api.freezing",
    "new_entries": "api.freezing",
    "unfreeze": "api.freezing",
    "expand": "api.grow",
    "grow": "api.grow",
    "load": "api.storage",
    "register_rule": "couple.custom",
    "report": "api.grow",
    "save": "api.storage",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'growkit' has no attribute {name!r}")
    return getattr(import_module(f"growkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
