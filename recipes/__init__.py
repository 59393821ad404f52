"""Continual learning: scenarios, methods, the trainer, metrics and reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from growkit.recipes.training.runs import load_test_sets, run

__all__ = ["load_test_sets", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `growkit --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'growkit.recipes' has no attribute {name!r}")
    return getattr(import_module("growkit.recipes.training.runs"), name)
