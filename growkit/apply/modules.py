"""Put a step into effect on a model."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from growkit.plan.resizing import Resizing
from growkit.torch_private import pre_hooks_of
from growkit.trace import attributes
from growkit.trace.restore import drop_caches
from growkit.trace.tensors import swap_tensors


def resize(model: nn.Module, step: Resizing, tensors: Mapping[str, torch.Tensor]) -> None:
    """Change the unwrapped `model` itself; `tensors` are those that the step has grown."""
    drop_caches(attributes.owners(model))
    for path, (_, value) in step.attributes.items():
        attributes.write(model, path, value)
    # Sizes go first: cuDNN lays out a recurrent layer's new weights by its `hidden_size` and `input_size`.
    swap_tensors(model, tensors)
    recompute_weights(model)


def recompute_weights(model: nn.Module) -> None:
    """Hook-based reparametrisations keep a derived `weight`, which would stay stale until the next call."""
    for module in model.modules():
        for hook in pre_hooks_of(module).values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                training, module.training = module.training, False
                hook(module, ())
                module.training = training
