"""Tell the rounding of a growth in 16 bits from any other change, with no record of that growth."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

Tensors = Mapping[str, torch.Tensor]


def undo_rounding(old: Tensors, new: Tensors, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Size]:
    """Give `new`, in place, the exact values that it is known to have rounded. Both are in 32 bits or more.

    `dtypes` are those in which `new` was stored. For each 16-bit tensor, returns the shape of the part at its
    start in which no rounding is left.
    """
    by_kind, exact = defaultdict(list), {}
    for name, tensor in old.items():
        by_kind[_kind(name)].append(tensor.detach())
    for name, tensor in new.items():
        if not tensor.is_floating_point() or dtypes[name].itemsize >= 4:
            continue
        # Blocks may have moved, so any tensor of the kind may be the old one.
        sources = [old[name].detach()] if name in old else []
        sources += by_kind[_kind(name)]
        has_grown = all(source.shape != tensor.shape for source in sources)
        exact[name] = torch.Size([0] * tensor.ndim) if has_grown else tensor.shape
        for values in (_unrounded(source, tensor.detach(), dtypes[name]) for source in sources):
            if values is not None:
                tensor.detach()[_start(values.shape)] = values
                exact[name] = values.shape
                break
    return exact


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _start(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _unrounded(old: torch.Tensor, new: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Return the exact values of the start of `new`, if that is `old`, as it was or rescaled for a norm."""
    if old.ndim != new.ndim or any(a > b for a, b in zip(old.shape, new.shape, strict=True)):
        return None
    part, first = new[_start(old.shape)], _start([1, 16][: old.ndim])
    if all(torch.equal(old[place].to(dtype).to(new), part[place]) for place in (first, ...)):
        return old
    # Some norms store their gain less one.
    for offset in (0, 1) if old.ndim == 1 and len(old) < len(new) else ():
        values = (old + offset) * math.sqrt(len(old) / len(new)) - offset
        # A model that is converted and then grown is rounded twice.
        if torch.allclose(part, values, rtol=torch.finfo(dtype).eps, atol=1e-6):
            return values
    return None


def add_rounding_noise(
    new: Tensors, exact: Mapping[str, torch.Size], dtypes: Mapping[str, torch.dtype]
) -> None:
    """Move each value outside the `exact` parts, in place, by as much as rounding may have moved it."""
    generator = torch.Generator().manual_seed(0)
    for name, shape in exact.items():
        if (tensor := new[name].detach()).shape != shape:
            noise = (torch.rand(tensor.shape, generator=generator) - 0.5) * torch.finfo(dtypes[name]).eps
            noise[_start(shape)] = 0
            tensor.mul_(1 + noise.to(tensor))
