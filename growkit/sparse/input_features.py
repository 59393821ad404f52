"""What the subspace router reads of a model's input: a vector of one size, whatever the input's length."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.trace.example import Example

# Larger images are averaged down to this size.
_SIDE = 32
# Token ids share this many places.
_BUCKETS = 2048


class MainInput(NamedTuple):
    """A model's first tensor argument, and where it is not padding, if another argument says so."""

    values: torch.Tensor
    mask: torch.Tensor | None


def main_input(inputs: Example, forward: Callable[..., Any]) -> MainInput:
    if len(inputs.args) == 1 and not inputs.kwargs and torch.is_tensor(inputs.args[0]):
        return MainInput(inputs.args[0], None)
    bound = inspect.signature(forward).bind_partial(*inputs.args, **inputs.kwargs).arguments
    named = {name: value for name, value in bound.items() if torch.is_tensor(value)}
    for value in bound.values():
        named |= {k: v for k, v in value.items() if torch.is_tensor(v)} if hasattr(value, "items") else {}
    values = next((value for name, value in named.items() if "mask" not in name), inputs.tensors()[0])
    for name, mask in named.items():
        if "mask" in name and mask.ndim == 2 and mask.shape == values.shape[:2]:
            # torch's padding masks are true for padding, and transformers' attention masks for the rest.
            return MainInput(values, mask == 0 if "padding" in name else mask != 0)
    return MainInput(values, None)


def mean_over_positions(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Average all axes between the first and the last, without the padding."""
    if mask is not None and values.shape[:-1] == mask.shape:
        return (values.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    if values.ndim == 2:
        return values.float()
    return values.mean(tuple(range(1, values.ndim - 1)), dtype=torch.float32)


def reduced(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape at which the routers read an input."""
    return (shape[0], _SIDE, _SIDE) if len(shape) == 3 and max(shape[1:]) > _SIDE else tuple(shape)


def input_features(main: MainInput, shape: Sequence[int] | None) -> torch.Tensor:
    """Flatten numbers, after averaging them to `shape`; of token ids, say which occur.

    `shape` is that of the first task's first input. Routes that were stored without it take all as numbers.
    """
    x, mask = main
    if shape is not None and not x.is_floating_point() and x.dtype not in (torch.uint8, torch.bool):
        ids = x.long()[..., None].flatten(1) % _BUCKETS
        counts = torch.ones_like(ids) if mask is None or x.ndim != 2 else mask
        found = torch.zeros(len(x), _BUCKETS, device=x.device).scatter_add_(1, ids, counts.float())
        return nn.functional.normalize(found.clamp_(max=1))
    x = x if x.is_floating_point() else x.float()
    if shape is not None and mask is not None and x.ndim == 3:
        return mean_over_positions(x, mask)
    wanted = reduced(x.shape[1:] if shape is None else shape)
    if wanted != x.shape[1:]:
        if x.ndim != len(wanted) + 1 or not 2 <= x.ndim <= 5:
            raise RequestError(f"the router knows inputs like {list(wanted)}, and got {list(x.shape[1:])}")
        # An image keeps its channels. In a sequence, either axis may be the one whose length changes.
        sizes = wanted[1:] if x.ndim > 3 else wanted
        x = getattr(nn.functional, f"adaptive_avg_pool{len(sizes)}d")(x, sizes)
    return x.flatten(1) if x.ndim > 1 else x[:, None]
