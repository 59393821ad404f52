"""Make sure that random new rows fire.

A random row can be negative on every input, and then it never passes its ReLU; a large one saturates a
gate. One forward pass gives each new row the sign that makes its mean output positive, and shrinks it
until its output's root mean square is at most one. Neither can affect the old channels.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.couple.values import Coupling
from growkit.plan.steps import Fill, Widen
from growkit.trace.example import Example
from growkit.trace.operations import operation_name

# The result's channel axis, the weight, its axis, and the new rows.
_Site = tuple[int, torch.Tensor, int, list[int]]


class _Calibrator(TorchFunctionMode):
    def __init__(self, sites: Mapping[tuple[str, int], _Site]) -> None:
        super().__init__()
        self.sites = sites
        self.calls: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = operation_name(func)
        self.calls[name] += 1
        if site := self.sites.get((name, self.calls[name])):
            axis, weight, weight_axis, rows = site
            if result.numel() and result.ndim > axis and result.shape[axis] == weight.shape[weight_axis]:
                outputs = result.movedim(axis, 0)[rows].reshape(len(rows), -1)
                sign = torch.where(outputs.mean(1) < 0, -1.0, 1.0)
                gain = (sign / outputs.square().mean(1).sqrt().clamp(min=1)).nan_to_num(1.0)
                result.movedim(axis, -1)[..., rows] *= gain
                weight.movedim(weight_axis, -1)[..., rows] *= gain
        return result


def calibrate(
    grown: nn.Module, example: Example, coupling: Coupling, step: Widen, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Adjust `tensors`, which `grown` is using, in place."""
    sites, seen = {}, set()
    for port, leaf, axis in coupling.writers:
        growth = (
            next((a for a in step.tensors[leaf.name].axes if a.axis == axis), None)
            if leaf.name in tensors
            else None
        )
        node = port.value.node
        if growth and node and "ordinal" in node.meta and leaf not in seen and not port.value.static:
            seen.add(leaf)
            if rows := growth.new_positions(Fill.RANDOM):
                sites[node.meta["operation"], node.meta["ordinal"]] = (
                    port.axis,
                    tensors[leaf.name],
                    axis,
                    rows,
                )
    if sites:
        example = example.cloned()
        with _Calibrator(sites):
            example.call(grown)
