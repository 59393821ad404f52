"""Continual learning: classes from folders of photos, and experiments with scenarios and methods."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from growkit.recipes.config.shared import Config, setting
    from growkit.recipes.learning.editing import edit_classes
    from growkit.recipes.learning.evaluate import evaluate
    from growkit.recipes.learning.export import export
    from growkit.recipes.learning.learn import learn
    from growkit.recipes.learning.predict import predict
    from growkit.recipes.training.method import Method, logits
    from growkit.recipes.training.runs import load_test_sets, run

__all__ = [
    "Config",
    "Method",
    "edit_classes",
    "evaluate",
    "export",
    "learn",
    "load_test_sets",
    "logits",
    "predict",
    "run",
    "setting",
]

# Imported on first use, so that `growkit --help` does not wait for torch.
_HOMES = {
    "Config": "config.shared",
    "Method": "training.method",
    "logits": "training.method",
    "setting": "config.shared",
    "edit_classes": "learning.editing",
    "evaluate": "learning.evaluate",
    "export": "learning.export",
    "learn": "learning.learn",
    "load_test_sets": "training.runs",
    "predict": "learning.predict",
    "run": "training.runs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'growkit.recipes' has no attribute {name!r}")
    return getattr(import_module(f"growkit.recipes.{_HOMES[name]}"), name)
