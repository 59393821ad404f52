"""From layouts and amounts to the runs of old and new entries on each axis."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from growkit.couple.holds import Cause
from growkit.couple.layout import Concat, Dim, Layout, Product, dims, factors, resolve, segments
from growkit.couple.values import Leaf, Role, Value
from growkit.plan.fills import Fills
from growkit.plan.resizing import AxisGrowth, Fill, Run, TensorGrowth


class Placement(NamedTuple):
    """Dimensions whose new entries don't simply follow the old ones with one fill."""

    # An equal number of new entries follows each old one, as between rotary frequencies.
    strided: Collection[Dim] = ()
    # In a weight that writes queries, keys and values together, the first part is drawn and the rest is zero.
    fused: Collection[Dim] = ()


def _grows(layout: Layout, growth: Mapping[Any, int]) -> bool:
    return any(dim in growth for dim in dims(layout))


def _counts_parts(layout: Layout) -> bool:
    """Whether this is the factor that tells queries from keys and values."""
    return layout.size in (2, 3) and all(
        dim.hold and dim.hold.cause is Cause.STRUCTURE for dim in dims(layout)
    )


def has_parts(layout: Layout, dim: Dim) -> bool:
    """Whether an axis has the size of a head once for queries, and again for keys."""
    parts = [part for part in segments(layout) if dim in dims(part) and isinstance(resolve(part), Product)]
    return len(parts) > 1 or any(_counts_parts(factor) for part in parts for factor in factors(part)[:-1])


def _runs(
    layout: Layout,
    growth: Mapping[Any, int],
    runs_of: Callable[[Dim, bool], list[Run]],
    is_first: bool = True,
) -> list[Run]:
    """`runs_of` gets a dimension, and whether this is in the first part of a fused axis."""
    layout = resolve(layout)
    if not _grows(layout, growth):
        return [Run(layout.size)]
    if isinstance(layout, Dim):
        return runs_of(layout, is_first)
    if isinstance(layout, Concat):
        runs = []
        for item in segments(layout):
            runs += _runs(item, growth, runs_of, is_first)
            is_first &= not isinstance(resolve(item), Product)
        return runs
    outer, *others = layout.items
    rest = others[0] if len(others) == 1 else Product(others)
    inner = _runs(rest, growth, runs_of, is_first)
    if _counts_parts(outer):
        return inner + _runs(rest, growth, runs_of, False) * (outer.size - 1)
    size, runs = sum(run.kept + run.added for run in inner), []
    for kept, added, span, fill, dropped in _runs(outer, growth, runs_of, is_first):
        runs += inner * kept if _grows(rest, growth) else [Run(kept * size)]
        runs += [Run(0, added * size, span * size, fill, dropped * rest.size)] if added or dropped else []
    return runs


def _axis_growth(
    axis: int,
    layout: Layout,
    growth: Mapping[Any, int],
    fill: Callable[[Dim], Fill],
    spans: Mapping[Dim, int],
    placement: Placement,
) -> AxisGrowth:
    def runs_of(dim: Dim, is_first: bool) -> list[Run]:
        amount, own = growth[dim], fill(dim)
        if is_first and own is Fill.ZERO and dim in placement.fused and has_parts(layout, dim):
            own = Fill.RANDOM
        if amount < 0:
            return [Run(dim.size + amount, dropped=-amount)]
        if dim in placement.strided:
            return [Run(1, amount // dim.size, 1, own)] * dim.size
        return [Run(dim.size, amount, spans.get(dim, dim.size), own)]

    merged: list[Run] = []
    for run in _runs(layout, growth, runs_of):
        waiting = merged.pop().kept if merged and not (merged[-1].added or merged[-1].dropped) else 0
        merged.append(run._replace(kept=run.kept + waiting))
    return AxisGrowth(axis, tuple(merged))


def tensor_growth(
    leaf: Leaf, growth: Mapping[Any, int], fills: Fills, placement: Placement | None = None
) -> TensorGrowth | None:
    """Return how one tensor grows, or None if it stays as it is."""
    placement = placement or Placement()
    axes, demanded = [], {}
    for axis, layout in enumerate(leaf.axes):
        if _grows(layout, growth):
            own = (
                placement
                if leaf.role is Role.DENSE and axis in leaf.written_axes
                else placement._replace(fused=())
            )
            axes.append(_axis_growth(axis, layout, growth, partial(fills.of, leaf, axis), fills.spans, own))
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
    axes = tuple(
        _axis_growth(axis, layout, growth, lambda _: Fill.NOISE, {}, Placement()) for axis, layout in growing
    )
    return TensorGrowth(axes) if axes else None
