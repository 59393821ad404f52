"""How far two lists of outputs are apart."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

# A mask constant is at least 2 to this power, and this many powers of two above all that is smaller.
_LEAST_MASK, _GAP = 6, 3


def difference(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> float:
    """The largest difference between outputs, each relative to the largest magnitude of the old one."""
    if [tensor.shape for tensor in old] != [tensor.shape for tensor in new]:
        return math.inf
    worst = 0.0
    for a, b in zip(old, new, strict=True):
        if a.numel():
            a, b = (_dense(tensor) for tensor in (a, b))
            errors = torch.where(a == b, 0.0, (a - b).abs().nan_to_num(math.inf, math.inf))
            worst = max(worst, (errors / _scales(a.abs().nan_to_num(posinf=0))).max().item())
    return worst


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _scales(magnitudes: torch.Tensor) -> torch.Tensor | float:
    """Return the scale by which each entry is judged. Masked ones, such as logits of -1e9, have their own."""
    if (largest := magnitudes.max().item()) < 2 ** (_LEAST_MASK - 1):
        return largest or 1.0
    scales = torch.full_like(magnitudes, largest)
    powers = torch.frexp(magnitudes[magnitudes > 0]).exponent.unique().tolist()
    for low, high in reversed(list(pairwise(powers))):
        # A few entries that happen to be small are not a scale of their own.
        if high >= _LEAST_MASK and high - low > _GAP:
            scales[magnitudes < 2.0**low] = max(2.0**low, min(1.0, largest))
    return scales
