"""Grow another set of the model's weights: a moving average, or an optimizer's slow weights."""

from collections.abc import Mapping

import torch

from growkit.apply.tensors import grow_tensor
from growkit.plan.resizing import Fill, Resizing

_FROM_OLD_VALUES = (Fill.MEAN, Fill.TYPICAL, Fill.COPY, Fill.SPLIT)


def grow_average(
    name: str, averages: Mapping[str, torch.Tensor], weights: torch.Tensor, step: Resizing
) -> torch.Tensor:
    """`averages[name]` in the shape of the grown `weights`, computing what it did.

    Entries that the step derives from old values are derived from the average's. The others are the model's.
    """
    growth, average = step.tensors[name], averages[name]
    grown = grow_tensor(name, averages, growth, step).to(average.dtype)
    for axis in growth.axes:
        added = [
            (at + run.kept, run.added) for run, _, at in axis.placed() if run.fill not in _FROM_OLD_VALUES
        ]
        for place in (*added, (axis.reused.start, len(axis.reused))):
            grown.narrow(axis.axis, *place).copy_(weights.detach().narrow(axis.axis, *place))
    return grown
