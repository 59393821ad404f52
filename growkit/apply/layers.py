"""Lateral twins and new hidden layers.

Each becomes a child of the layer that it extends and is called from a forward hook, so the model keeps
its class, its code and its old `state_dict` keys.
"""

import copy
import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import nn

from growkit.apply.tensors import seeded
from growkit.plan.steps import AddLayers

_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def _add_twin(name: str, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + getattr(layer, name)(*args, **kwargs)


def _pass_through(name: str, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    return getattr(layer, name)(output)


@torch.no_grad()
def add_layers(model: nn.Module, step: AddLayers) -> None:
    for path in step.layers:
        layer = model.get_submodule(path)
        numbered = (f"{step.kind}{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([step.kind], numbered) if not hasattr(layer, name))
        generator = seeded(step.seed, path, name)
        with torch.random.fork_rng(devices=[]):
            added = (_twin if step.kind == "lateral" else _hidden_layer)(layer, step.exact, generator)
        added.train(layer.training).requires_grad_()
        layer.add_module(name, added)
        hook = _add_twin if step.kind == "lateral" else _pass_through
        layer.register_forward_hook(partial(hook, name), with_kwargs=True)


def _is_input_major(layer: Any) -> bool:
    """Transposed convolutions, and GPT-2's linear layers, store their weight as (inputs, outputs)."""
    return getattr(layer, "transposed", False) or (
        layer.weight.ndim == 2 and not isinstance(layer, nn.Linear)
    )


def _output_width(layer: Any) -> int:
    return getattr(layer, "out_channels", None) or layer.weight.shape[int(_is_input_major(layer))]


def _draw(layer: Any, generator: torch.Generator) -> None:
    fan_in = layer.weight.numel() // _output_width(layer)
    layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator) * math.sqrt(2 / fan_in))


def _twin(layer: nn.Module, exact: bool, generator: torch.Generator) -> nn.Module:
    twin = copy.copy(layer)
    # Same class and settings, without the layer's hooks and earlier additions.
    vars(twin).update(vars(nn.Module()))
    twin._buffers.update(copy.deepcopy(layer._buffers))
    twin._non_persistent_buffers_set.update(layer._non_persistent_buffers_set)
    for name, parameter in layer._parameters.items():
        twin.register_parameter(
            name, None if parameter is None else nn.Parameter(torch.zeros_like(parameter))
        )
    if not exact:
        _draw(twin, generator)
    return twin


def _hidden_layer(layer: Any, exact: bool, generator: torch.Generator) -> nn.Module:
    """PReLU, then a square layer. A slope of one and the identity leave the function as it was."""
    width, weight = _output_width(layer), layer.weight
    dense: Any
    if weight.ndim == 2:
        dense = nn.Linear(width, width, bias=False)
        nn.init.eye_(dense.weight)
    else:
        kernel = tuple(3 if size > 1 else 1 for size in weight.shape[2:])
        groups = getattr(layer, "groups", 1)
        dense = _CONVOLUTIONS[weight.ndim](width, width, kernel, padding="same", groups=groups, bias=False)
        nn.init.dirac_(dense.weight, groups)
    if not exact:
        _draw(dense, generator)
    return nn.Sequential(nn.PReLU(init=float(exact)), dense).to(weight.device, weight.dtype)
