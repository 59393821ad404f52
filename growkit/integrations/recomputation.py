"""Reentrant gradient checkpointing in a model whose first layers are frozen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction


def reach_checkpointed_weights(is_needed: Callable[[], bool]) -> None:
    """Make a reentrant checkpoint pass gradient to its weights though none of its inputs needs any.

    torch passes none then, and has no hook in front of a checkpoint, so its `apply` is wrapped. A gradient
    for the model's input would do too, but would take every backward pass through all old blocks.
    """
    apply = CheckpointFunction.apply

    def reaching(function: Any, *args: Any) -> Any:
        floats = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
        is_cut_off = torch.is_grad_enabled() and floats and not any(arg.requires_grad for arg in floats)
        if is_cut_off and is_needed() and _may_train(function):
            args = tuple(arg.detach().requires_grad_() if arg is floats[0] else arg for arg in args)
        return apply(function, *args)

    CheckpointFunction.apply = staticmethod(reaching)


def _may_train(function: Any) -> bool:
    function = getattr(function, "func", function)
    module = getattr(function, "__self__", function)
    return not isinstance(module, nn.Module) or any(p.requires_grad for p in module.parameters())
