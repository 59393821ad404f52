"""Slices and index tensors."""

from typing import Any

import torch

from growkit.couple.call import Call, Unsupported
from growkit.couple.holds import POSITION, Cause
from growkit.couple.layout import Layout, concat, fixed, hold, hold_of, is_held
from growkit.couple.rules.table import rule
from growkit.couple.unify import cut, divide
from growkit.couple.values import Flow, Value
from growkit.trace.sizes import Traced, plain


def sliced(call: Call, layout: Layout, where: slice) -> Layout:
    start, stop, step = where.start, where.stop, where.step
    if not all(bound is None or isinstance(bound, int) for bound in (start, stop, step)):
        raise Unsupported
    if start is None and stop is None and step is None:
        return layout
    chosen = range(layout.size)[slice(plain(start), plain(stop), plain(step))]
    if (
        chosen.step > 1
        and stop is None
        and 0 <= (plain(start) or 0) < chosen.step
        and not layout.size % chosen.step
    ):
        strides, within = divide(layout, len(chosen), call.clash)
        hold(within, POSITION)
        return strides
    if stop is None and step is None and isinstance(start, Traced) and plain(start) == layout.size:
        # The rest after a part that is the whole, as with rotary positions on all of a head.
        call.require_size(layout, start)
        return fixed(0)
    clipped = any(bound is not None and abs(plain(bound)) > layout.size for bound in (start, stop))
    if is_held(layout) or chosen.step > 1 or clipped or not chosen:
        hold(layout, call.clash)
        return fixed(len(chosen), hold_of(layout))
    before, rest = cut(layout, chosen.start)
    middle, after = cut(rest, len(chosen))
    for bound, head, tail in ((start, [before], [middle, after]), (stop, [before, middle], [after])):
        if bound is not None:
            call.claim(bound)
            call.require_size(*((concat(head), bound) if plain(bound) >= 0 else (concat(tail), -bound)))
    return middle


def _span(item: Any) -> int:
    """How many axes one entry of an index uses up."""
    if isinstance(item, Value) and item.node and item.node.meta["dtype"] == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _indexed(call: Call, x: Value, index: Any, rank: int | None) -> list[Layout]:
    """The layouts of `x[index]`; `rank` is its number of axes, where the trace shows it."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, bool) for item in items):
        raise Unsupported
    at = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (x.ndim - sum(map(_span, items)))
    axes: list[Layout] = []
    source, gathered = iter(x.axes), []
    for item in items:
        if item is None:
            axes.append(fixed(1))
        elif isinstance(item, slice):
            axes.append(sliced(call, next(source), item))
        else:
            picks = (
                POSITION if isinstance(item, int) else call.because(Cause.NO_FILL, "picks channels by index")
            )
            for layout in (*(next(source) for _ in range(_span(item))), *getattr(item, "axes", ())):
                hold(layout, picks)
            if not isinstance(item, int):
                gathered.append(len(axes))
    if not gathered:
        return axes
    # The axes of index tensors stay in place if the tensors are neighbours, and otherwise go first.
    at = gathered[0] if len(set(gathered)) == 1 else 0
    if rank is None:
        return [*axes[:at], *([fixed(1)] if at else []), *axes[at:]]
    return [*axes[:at], *map(fixed, call.shape[at : at + rank - len(axes)]), *axes[at:]]


@rule("getitem")
def getitem(call: Call) -> Value:
    return call.rearranged(call.input, _indexed(call, call.input, call.args[1], len(call.shape)))


def assigned(call: Call, x: Value, index: Any, source: Any) -> Value:
    """`x` after `x[index] = source`."""
    target = _indexed(call, x, index, None)
    if isinstance(source, Value):
        call.broadcast(target, source.axes)
        call.positions(source.axes[: max(0, source.ndim - len(target))], ())
    return call.value(x.axes, Flow([[x], [source]], side_by_side=True))


@rule("setitem")
def setitem(call: Call) -> Value:
    return assigned(call, *call.args)


@rule("narrow")
def narrow(call: Call) -> Value:
    x, axis, start, length = call.input, call.axis(1), call.arg(2, "start"), call.arg(3, "length")
    if not isinstance(start, int) or plain(start) < 0:
        raise Unsupported
    call.claim(length)
    piece = sliced(call, x.axes[axis], slice(start, start + length))
    return call.rearranged(x, [*x.axes[:axis], piece, *x.axes[axis + 1 :]])


@rule("select index_select")
def select(call: Call) -> Value:
    x, axis = call.input, call.axis(1)
    return call.rearranged(
        x, _indexed(call, x, (*[slice(None)] * axis, call.arg(2, "index")), len(call.shape))
    )


@rule("gather take_along_dim")
def gather(call: Call) -> Value:
    x = call.input
    is_gather = call.name == "gather"
    axis, index = call.axis(1 if is_gather else 2), call.arg(2 if is_gather else 1, "index", "indices")
    hold(x.axes[axis], call.because(Cause.NO_FILL, "picks channels by index"))
    axes = [
        theirs
        if place == axis
        else call.unify(own, theirs)
        if is_gather
        else call.broadcast([own], [theirs])[0]
        for place, (own, theirs) in enumerate(zip(x.axes, index.axes, strict=True))
    ]
    return call.value(axes, Flow([[x]], [index]))
