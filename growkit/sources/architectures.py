"""Build a model from its name. A name can only pick a model that one of the libraries ships."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.errors import CheckpointError, RequestError, refusing
from growkit.integrations import diffusers, timm, torchvision, transformers
from growkit.models import MODELS
from growkit.pipeline.history import Architecture, History, history_of
from growkit.trace.tensors import named_tensors, swap_tensors

_BUILDERS = {
    "torchvision": torchvision.build,
    "timm": timm.build,
    "transformers": transformers.build,
    "diffusers": diffusers.build,
    "growkit": lambda name, options: MODELS[name](**options),
}


def build(
    architecture: Architecture,
    stored: dict[str, torch.Tensor] | None = None,
    seed: int = 0,
    *,
    blank: bool = False,
) -> nn.Module:
    """A model with random weights, or `blank` ones. One far larger than the `stored` tensors is refused."""
    with (
        refusing(CheckpointError, f"can't build {str(architecture)[:100]}"),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        within(stored),
        _Blank() if blank else nullcontext(),
    ):
        torch.default_generator.manual_seed(seed)
        return _BUILDERS[architecture.library](architecture.name, dict(architecture.options)).eval()


class _Blank(TorchFunctionMode):
    """Drawing weights takes most of the time to build a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", "").endswith(
            ("normal_", "uniform_", "erfinv_")
        ):
            return target.detach().fill_(0.01)
        return func(*args, **(kwargs or {}))


@contextmanager
def within(stored: dict[str, torch.Tensor] | None) -> Iterator[None]:
    """Parameters are registered before they are filled, so an absurd one is caught while it costs nothing."""
    if stored is None:
        yield
        return
    # Tied and replaced parameters are made more than once.
    numbers, tensors = 4 * sum(t.numel() for t in stored.values()) + 10**8, 4 * len(stored) + 2000

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal numbers, tensors
        numbers, tensors = numbers - parameter.numel(), tensors - 1
        if min(numbers, tensors) < 0:
            raise CheckpointError("the named architecture is far larger than the file's weights")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def with_classes(model: nn.Module, num_classes: int, seed: int = 0) -> nn.Module:
    """A copy of a classifier that has not been grown yet, with a new head for this many classes."""
    history = history_of(model)
    architecture = history.architecture if history else None
    if history is None or architecture is None or history.plans:
        raise RequestError("only an ungrown torchvision, timm or transformers classifier can take a new head")
    options = {**architecture.options, "num_classes": num_classes}
    if architecture.library == "transformers":
        config: Any = copy.deepcopy(model.config)
        config.num_labels = num_classes
        options = {"config": config.to_dict()}
    architecture = replace(architecture, options=options)
    fresh = build(architecture, seed=seed)
    old, new = named_tensors(model), named_tensors(fresh)
    swap_tensors(
        fresh, {n: t.detach().clone() for n, t in old.items() if n in new and new[n].shape == t.shape}
    )
    History(architecture, confirmed=True, examples=history.examples).attach(fresh)
    return fresh
