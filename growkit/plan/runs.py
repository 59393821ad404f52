"""From layouts and amounts to the runs of old and new entries on each axis."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from growkit.couple.layout import Concat, Dim, Layout, dims, resolve
from growkit.couple.values import Leaf, Value
from growkit.plan.fills import Fills
from growkit.plan.resizing import AxisGrowth, Fill, Run, TensorGrowth


def _grows(layout: Layout, growth: Mapping[Any, int]) -> bool:
    return any(dim in growth for dim in dims(layout))


def _runs(layout: Layout, growth: Mapping[Any, int], run_of: Callable[[Dim], Run]) -> list[Run]:
    layout = resolve(layout)
    if not _grows(layout, growth):
        return [Run(layout.size)]
    if isinstance(layout, Dim):
        return [run_of(layout)]
    if isinstance(layout, Concat):
        return [run for item in layout.items for run in _runs(item, growth, run_of)]
    at = next(index for index, item in enumerate(layout.items) if _grows(item, growth))
    outer, inner = (
        math.prod(item.size for item in items) for items in (layout.items[:at], layout.items[at + 1 :])
    )
    runs = _runs(layout.items[at], growth, run_of)
    return [Run(run.kept * inner, run.added * inner, run.span * inner, run.fill) for run in runs] * outer


def _axis_growth(
    axis: int,
    layout: Layout,
    growth: Mapping[Any, int],
    fill: Callable[[Dim], Fill],
    spans: Mapping[Dim, int],
) -> AxisGrowth:
    merged: list[Run] = []
    for run in _runs(
        layout, growth, lambda dim: Run(dim.size, growth[dim], spans.get(dim, dim.size), fill(dim))
    ):
        waiting = merged.pop().kept if merged and not merged[-1].added else 0
        merged.append(run._replace(kept=run.kept + waiting))
    return AxisGrowth(axis, tuple(merged))


def tensor_growth(leaf: Leaf, growth: Mapping[Any, int], fills: Fills) -> TensorGrowth | None:
    axes, demanded = [], {}
    for axis, layout in enumerate(leaf.axes):
        if _grows(layout, growth):
            axes.append(_axis_growth(axis, layout, growth, partial(fills.of, leaf, axis), fills.spans))
            demanded[axis] = [
                found for dim in dims(layout) if (found := fills.demands.fills.get((leaf, axis, dim)))
            ]
    factor, offset = fills.gain_of(leaf)
    if not axes and factor == 1:
        return None
    # Columns first, so that a new row decides all its entries; rows that a norm relies on come last.
    axes.sort(key=lambda grown: (grown.axis in leaf.written_axes, bool(demanded[grown.axis])))
    scale = next((scale.name for found in demanded.values() for _, scale in found if scale), None)
    is_random = any(run.fill in (Fill.RANDOM, Fill.BALANCED) for grown in axes for run in grown.runs)
    std, correction = math.sqrt(2 / leaf.fan_in) if is_random else 0.0, fills.corrections.get(leaf, 0)
    return TensorGrowth(tuple(axes), std, scale, factor, offset, leaf.padding_row, correction)


def interface_growth(value: Value, growth: Mapping[Any, int]) -> TensorGrowth | None:
    """How an input or output of the model grows. New input channels are tested with noise."""
    growing = [(axis, layout) for axis, layout in enumerate(value.axes) if _grows(layout, growth)]
    axes = tuple(_axis_growth(axis, layout, growth, lambda _: Fill.NOISE, {}) for axis, layout in growing)
    return TensorGrowth(axes) if axes else None
