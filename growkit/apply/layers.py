"""What lateral twins and new hidden layers share.

Each becomes a child of the layer that it extends and is called from a forward hook, so the model keeps
its class, its code and its old `state_dict` keys.
"""

import math
from typing import Any

import torch
from torch import nn


# Pickled models name these two hooks, so they stay here.
def _add_twin(name: str, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + getattr(layer, name)(*args, **kwargs)


def _pass_through(name: str, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    return getattr(layer, name)(output)


def _is_input_major(layer: Any) -> bool:
    """Transposed convolutions, and GPT-2's linear layers, store their weight as (inputs, outputs)."""
    return getattr(layer, "transposed", False) or (
        layer.weight.ndim == 2 and not isinstance(layer, nn.Linear)
    )


def output_width(layer: Any) -> int:
    return getattr(layer, "out_channels", None) or layer.weight.shape[int(_is_input_major(layer))]


def draw(layer: Any, generator: torch.Generator) -> None:
    fan_in = layer.weight.numel() // output_width(layer)
    layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator) * math.sqrt(2 / fan_in))


HOOKS = {"beside": _add_twin, "after": _pass_through}
