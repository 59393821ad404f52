"""Turn the user's own objects, and the factories that make them, into settings of a run."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from growkit.recipes.config.shared import DATASETS, Given
from growkit.recipes.errors import ConfigError
from growkit.recipes.opening import names_factory
from growkit.recipes.scenarios.datasets import checked_pairs
from growkit.recipes.training.method import Method
from torch import nn

from growkit.sources import naming
from growkit.verify.freshness import looks_trained


def method_named(method: Any) -> Any:
    """Return the name of a method that may be given as its class, or as `file.py:Class`."""
    if isinstance(method, str) and ":" in method:
        with naming.imported(method, "a method") as found:
            method = found
    if isinstance(method, type):
        if not issubclass(method, Method) or "name" not in vars(method):
            raise ConfigError(f"{method.__name__} must be a subclass of recipes.Method, and have a name")
        return method.name
    return method


def split_given(settings: Mapping[str, Any], seed: int) -> tuple[dict[str, Any], Given]:
    """Replace objects and factories by names that a run can store, and return the objects beside those."""
    plain = dict(settings)
    tasks, model, collate = plain.get("scenario"), plain.get("model"), plain.pop("collate_fn", None)
    with torch.random.fork_rng(devices=[]):
        # The data is the same for every seed, and the first weights are not.
        torch.default_generator.manual_seed(0)
        if isinstance(tasks, str) and names_factory(tasks):
            with naming.imported(tasks, "tasks") as factory:
                tasks = factory()
        torch.default_generator.manual_seed(seed)
        if isinstance(model, str) and names_factory(model) and not os.path.exists(model):
            model = naming.from_factory(model)
        elif callable(model) and not isinstance(model, nn.Module):
            model = model()
    pairs = [] if isinstance(tasks, str | None) else checked_pairs(tasks)
    if pairs:
        plain |= {"scenario": DATASETS, "tasks": plain.get("tasks") or len(pairs)}
    elif collate:
        raise ConfigError("collate_fn is for a run on your own datasets")
    if not isinstance(model, nn.Module):
        return plain, Given(pairs, collate)
    plain["model"] = f"<{type(model).__name__}>"
    is_trained = looks_trained(model, lambda tensor: tensor)
    return plain, Given(pairs, collate, model, is_trained)
