"""The rows with which new tokens start."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from growkit.plan.vocabulary import Side


class Start(NamedTuple):
    """A new row is a weighted mean of old ones, so its logit is never the highest, on any input.

    Each of the token's pieces weighs `ratio` times the one before. Together they have `share` of the weight,
    and the rest goes to the mean of all rows.
    """

    ratio: float
    share: float


# Where rows score tokens: the best in `benchmarks/tokens.py search` with a share below one. At one, a
# token whose pieces are all alike would tie with them, and take half of their probability.
STARTS = {Side.INPUT: Start(1.0, 1.0), Side.OUTPUT: Start(0.25, 0.75), Side.TIED: Start(1.0, 0.75)}


@torch.no_grad()
def new_rows(old: torch.Tensor, pieces: Sequence[Sequence[int]], start: Start) -> torch.Tensor:
    """Return a row for each list of pieces, which index the `old` rows. An empty list gets their mean."""
    dtype = torch.promote_types(old.dtype, torch.float32)
    # A bias may rule tokens out with minus infinity.
    old = old.nan_to_num(0, 0, 0) if old.numel() == len(old) else old
    # In parts, since a 16-bit table is raised to be summed.
    mean = sum(part.sum(0, dtype=dtype) for part in old.split(4096)) / len(old)
    rows = torch.as_tensor(mean).expand(len(pieces), *old.shape[1:]).clone()
    for row, ids in zip(rows, pieces, strict=True):
        if known := [index for index in ids if index < len(old)]:
            weights = (torch.arange(len(known)).to(row) * torch.tensor(start.ratio).log()).softmax(0)
            row.lerp_(torch.tensordot(weights, old[known].to(dtype), 1), start.share)
    return rows
