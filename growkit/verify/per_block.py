"""Compare outputs that have an entry for each block, such as hidden states or router logits."""

import math
from collections.abc import Callable, Sequence

import torch

from growkit.verify.difference import difference

# An entry this near to an old one is that one, and no other need be looked at.
_SAME = 1e-6
Trim = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def old_entries(
    old: Sequence[torch.Tensor], new: Sequence[torch.Tensor], blocks: int, trimmed: Trim
) -> list[torch.Tensor]:
    """Pick from the outputs of a model with so many more `blocks` those that the old model has too.

    They keep their order. `trimmed(new, old)` takes off what other growth has added to one output.
    """

    def comparable(tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        tensor = trimmed(tensor, original)
        axis = _stacking_axis(original, tensor, blocks)
        if axis is None:
            return tensor
        return torch.stack(_nearest(original.unbind(axis), tensor.unbind(axis), lambda t, _: t), axis)

    return _nearest(old, new, comparable) if len(new) >= len(old) else list(new)


def _stacking_axis(old: torch.Tensor, new: torch.Tensor, blocks: int) -> int | None:
    """The axis along which one tensor holds an entry for each block, if there is one."""
    axes = [axis for axis in range(old.ndim) if old.ndim == new.ndim and old.shape[axis] != new.shape[axis]]
    is_stack = len(axes) == 1 and 0 < new.shape[axes[0]] - old.shape[axes[0]] <= blocks and old.numel()
    return axes[0] if is_stack else None


def _nearest(
    old: Sequence[torch.Tensor], new: Sequence[torch.Tensor], comparable: Trim
) -> list[torch.Tensor]:
    """For each old tensor in turn, the nearest of the new ones that leaves enough for the rest."""
    picked, start = [], 0
    for number, original in enumerate(old):
        places = range(start, len(new) - len(old) + number + 1)
        least, best = math.inf, start
        for place in places if len(places) > 1 else ():
            if (found := difference([original], [comparable(new[place], original)])) < least:
                least, best = found, place
            if least <= _SAME:
                break
        picked.append(comparable(new[best], original))
        start = best + 1
    return picked
