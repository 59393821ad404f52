"""Put a step into effect on a model, or on a copy of it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from growkit.errors import RequestError, first_line
from growkit.integrations.wrappers import unwrap
from growkit.plan.resizing import Resizing
from growkit.torch_private import pre_hooks_of
from growkit.trace import attributes
from growkit.trace.restore import drop_caches
from growkit.trace.tensors import like, named_tensors, swap_tensors


def resize(model: nn.Module, step: Resizing, tensors: Mapping[str, torch.Tensor]) -> None:
    """Change the unwrapped `model` itself; `tensors` are those that the step has grown."""
    swap_tensors(model, tensors)
    drop_caches(attributes.owners(model))
    for path, (_, value) in step.attributes.items():
        attributes.write(model, path, value)
    recompute_weights(model)


def recompute_weights(model: nn.Module) -> None:
    """Hook-based reparametrisations keep a derived `weight`, which would stay stale until the next call."""
    for module in model.modules():
        for hook in pre_hooks_of(module).values():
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
