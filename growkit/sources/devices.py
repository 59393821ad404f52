"""Choose a device, and move a model there without reading the weights that stay on disk."""

import os

import torch
from torch import nn

from growkit.errors import GrowkitError, refusing
from growkit.trace.lazy import LazyTensor
from growkit.trace.tensors import named_tensors, swap_tensors


def device_named(name: str, error: type[GrowkitError]) -> torch.device:
    """Return a device that works, or raise `error`. Under torchrun, "cuda" is this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with refusing(error, f"the device {name!r} can't be used"):
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    return device


def move_to(model: nn.Module, device: torch.device) -> None:
    """Like `model.to`, but a lazy weight goes to the device only while it is used."""
    away = {name: tensor for name, tensor in named_tensors(model).items() if tensor.device != device}
    moved = {
        name: tensor.on(device) if isinstance(tensor, LazyTensor) else tensor.detach().to(device)
        for name, tensor in away.items()
    }
    swap_tensors(model, moved)
