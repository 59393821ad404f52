"""List and replace the parameters and buffers of a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from growkit.torch_private import (
    Registry,
    buffers_of,
    copy_gradient_hooks,
    parameters_of,
    refresh_flat_weights,
)
from growkit.trace import lazy
from growkit.trace.attributes import join, walk
from growkit.trace.lazy import LazyTensor


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers by name. A shared tensor stands once, under its first name."""
    modules = walk(model)
    return tensors_in(modules, parameters_of) | tensors_in(modules, buffers_of)


def tensors_in(modules: list[tuple[str, Any]], registry: Registry) -> dict[str, torch.Tensor]:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        if own := registry(module):
            for name, tensor in own.items():
                if tensor is not None and (key := id(tensor)) not in found:
                    found[key] = f"{path}.{name}" if path else name, tensor
    return dict(found.values())


def first_names(model: nn.Module) -> dict[str, str]:
    """Map every name of every tensor to the name that it has in `named_tensors`."""
    first = {id(tensor): name for name, tensor in named_tensors(model).items()}
    return {
        join(path, name): first[id(tensor)]
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items())
        if tensor is not None
    }


def like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return `data` as the same kind of thing as `old`: a parameter, frozen or not, or a buffer."""
    if not isinstance(old, nn.Parameter | LazyTensor) or isinstance(data, nn.Parameter | LazyTensor):
        return data
    if isinstance(old, LazyTensor):
        return nn.Parameter(data)
    parameter = nn.Parameter(data, requires_grad=old.requires_grad)
    vars(parameter).update(vars(old))
    copy_gradient_hooks(old, parameter)
    return parameter


def swap_tensors(model: nn.Module, replacements: Mapping[str, torch.Tensor]) -> None:
    """Put new tensors in place by name. Shared tensors stay shared."""
    current = named_tensors(model)
    by_id = {id(current[name]): like(current[name], data) for name, data in replacements.items()}
    for _, module in walk(model):
        for registry in (parameters_of(module), buffers_of(module)):
            for name, tensor in list(registry.items()):
                if id(tensor) in by_id:
                    registry[name] = by_id[id(tensor)]
        if isinstance(module, nn.RNNBase):
            refresh_flat_weights(module)


def make_lazy(model: nn.Module) -> None:
    """Make the large weights lazy, so that whatever is derived from them exists only while it is used."""
    # These keep references of their own to their weights.
    bound = (nn.RNNBase, torch.jit.ScriptModule)
    kept = {id(p) for module in model.modules() if isinstance(module, bound) for p in module.parameters()}
    large = {
        n: p
        for n, p in model.named_parameters()
        if p.numel() >= lazy.LARGE and id(p) not in kept and not isinstance(p, LazyTensor)
    }
    swap_tensors(
        model, {name: LazyTensor.of(p.shape, p.dtype, p.device, p.detach) for name, p in large.items()}
    )


def load_lazy(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Make and swap in the lazy ones among `tensors`, one at a time, so that each old one is freed."""
    # The largest need the most room while they are made, so they go before the model has grown.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].numel()):
        if isinstance(tensor, LazyTensor):
            swap_tensors(model, {name: tensor.load_last()})


def is_lazy(model: nn.Module) -> bool:
    return any(isinstance(parameter, LazyTensor) for parameter in model.parameters())


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
