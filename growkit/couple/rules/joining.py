"""Putting tensors together and taking them apart."""

from collections.abc import Sequence
from itertools import pairwise

from growkit.couple.call import Call, Unsupported, give_role
from growkit.couple.holds import POSITION
from growkit.couple.layout import Layout, concat, fixed, hold
from growkit.couple.rules.indexing import sliced
from growkit.couple.rules.table import rule
from growkit.couple.unify import cut, divide
from growkit.couple.values import Flow, Role, Value
from growkit.trace.sizes import plain


def _shared_axes(call: Call, parts: Sequence[Value], apart: int | None) -> list[Layout]:
    columns = zip(*(part.axes for part in parts), strict=True)
    return [concat(column) if axis == apart else call.unify(*column) for axis, column in enumerate(columns)]


def _joined(call: Call, parts: Sequence[Value], axes: Sequence[Layout]) -> Value:
    result = call.value(axes, Flow([[part] for part in parts], side_by_side=True))
    for part in parts:
        give_role(part, Role.SHIFT if result.static and part.ndim == 1 else Role.TABLE)
    return result


@rule("cat concat concatenate")
def cat(call: Call) -> Value:
    # torch.cat skips empty vectors, whatever the other shapes; key-value caches start as such.
    parts = [part for part in call.arg(0, "tensors") if part.shape != [0]]
    if not parts:
        raise Unsupported
    return _joined(call, parts, _shared_axes(call, parts, call.axis(1, default=0, ndim=len(call.shape))))


@rule("stack")
def stack(call: Call) -> Value:
    parts = call.arg(0, "tensors")
    axes = _shared_axes(call, parts, None)
    axes.insert(call.axis(1, default=0, ndim=len(call.shape)), fixed(len(parts)))
    return _joined(call, parts, axes)


def _pieces(call: Call, axis: int, layouts: Sequence[Layout]) -> list[Value]:
    x = call.input
    return [call.rearranged(x, [*x.axes[:axis], layout, *x.axes[axis + 1 :]]) for layout in layouts]


def _equal_pieces(call: Call, axis: int) -> list[Layout]:
    count, layout = len(call.results), call.input.axes[axis]
    sizes = [result.meta["shape"][axis] for result in call.results]
    if len(set(sizes)) > 1 or not layout.size:
        why = call.clash
        hold(layout, why)
        return [fixed(size, why) for size in sizes]
    parts, piece = divide(layout, count, call.clash) if count > 1 else (fixed(1), layout)
    hold(parts, POSITION)
    return [piece] * count


@rule("chunk tensor_split")
def chunk(call: Call) -> list[Value]:
    axis, count = call.axis(2, default=0), call.arg(1, "chunks", "sections", "indices")
    if isinstance(count, tuple | list):
        bounds = pairwise([None, *count, None])
        return _pieces(call, axis, [sliced(call, call.input.axes[axis], slice(*pair)) for pair in bounds])
    if plain(count) != len(call.results):
        raise Unsupported
    return _pieces(call, axis, _equal_pieces(call, axis))


@rule("split split_with_sizes")
def split(call: Call) -> list[Value]:
    axis, sizes = call.axis(2, default=0), call.arg(1, "split_size_or_sections", "split_size", "split_sizes")
    if isinstance(sizes, int):
        layouts = _equal_pieces(call, axis)
        call.require_size(layouts[0], sizes)
        return _pieces(call, axis, layouts)
    layouts, rest = [], call.input.axes[axis]
    for size, result in zip(sizes, call.results, strict=True):
        piece, rest = cut(rest, result.meta["shape"][axis])
        call.require_size(piece, size)
        layouts.append(piece)
    return _pieces(call, axis, layouts)


@rule("unbind")
def unbind(call: Call) -> list[Value]:
    x, axis = call.input, call.axis(1, default=0)
    hold(x.axes[axis], POSITION)
    return [call.rearranged(x, [*x.axes[:axis], *x.axes[axis + 1 :]]) for _ in call.results]
