"""Put a step into effect on a model, or on a copy of it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from growkit.apply.layers import add_layers
from growkit.errors import RequestError, first_line
from growkit.plan.steps import Step, Widen
from growkit.trace import attributes
from growkit.trace.borrow import drop_caches, like, named_tensors, swap_tensors, unwrap
from growkit.trace.deferred import Deferred


def install(model: nn.Module, step: Step, tensors: Mapping[str, torch.Tensor]) -> None:
    """Change the unwrapped `model` itself; `tensors` are those that the step has grown."""
    if not isinstance(step, Widen):
        add_layers(model, step)
        return
    swap_tensors(model, tensors)
    drop_caches(attributes.owners(model))
    for path, (_, value) in step.attributes.items():
        attributes.write(model, path, value)
    recompute_weights(model)


def settle_deferred(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Make and swap in one deferred tensor at a time, so that each old one is freed; return the others."""
    # The largest need the most room while they are made, so they go before the model has grown.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].numel()):
        if isinstance(tensor, Deferred):
            swap_tensors(model, {name: tensor.load_last()})
    return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Deferred)}


def recompute_weights(model: nn.Module) -> None:
    """Hook-based reparametrisations keep a derived `weight`, which would stay stale until the next call."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                training, module.training = module.training, False
                hook(module, ())
                module.training = training


def copy_with(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
    """A deep copy that takes `tensors` in place of their namesakes, so that each is allocated once."""
    current = named_tensors(unwrap(model))
    memo: dict[int, Any] = {id(current[name]): like(current[name], data) for name, data in tensors.items()}
    for owner in attributes.owners(model):
        for _, value in owner.items:
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise RequestError(f"the model can't be copied ({first_line(error)}); pass inplace=True") from error


def refresh_wrappers(model: nn.Module) -> None:
    """DistributedDataParallel's buckets are laid out for the parameters that it first saw."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            state = module.__getstate__()
            del module.reducer
            module.__setstate__(state)
