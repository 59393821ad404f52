"""Views, permutations and repetitions."""

from collections.abc import Sequence
from typing import Any

from growkit.couple.call import Call
from growkit.couple.holds import BROADCAST
from growkit.couple.layout import Layout, fixed, hold, is_held, product
from growkit.couple.rules.table import rule
from growkit.couple.unify import reshape
from growkit.couple.values import Flow, Value
from growkit.trace.sizes import origin_of, plain


def _reshaped(call: Call, axes: Sequence[Layout], asked: Sequence[Any], sizes: Sequence[int]) -> list[Layout]:
    # A leading -1 stands for the batch; elsewhere it may stand for a single head.
    may_grow = [
        call.may_change(origin_of(size)) or (index > 0 and plain(size) == -1)
        for index, size in enumerate(asked)
    ]
    result = reshape(axes, sizes, may_grow, call.clash)
    for layout, size in zip(result, asked, strict=True):
        if plain(size) != -1:
            call.require_size(layout, size)
    return result


@rule("view reshape")
def view(call: Call) -> Value:
    x = call.input
    return call.rearranged(x, _reshaped(call, x.axes, call.sizes(1, "shape", "size"), call.shape))


@rule("view_as reshape_as")
def view_as(call: Call) -> Value:
    x, other = call.input, call.arg(1, "other")
    axes = reshape(x.axes, call.shape, [not is_held(axis) for axis in other.axes], call.clash)
    return call.rearranged(x, [call.unify(own, theirs) for own, theirs in zip(axes, other.axes, strict=True)])


@rule("flatten ravel")
def flatten(call: Call) -> Value:
    x = call.input
    start, end = call.axis(1, "start_dim", default=0), call.axis(2, "end_dim", default=-1) + 1
    return call.rearranged(x, [*x.axes[:start], product(x.axes[start:end]), *x.axes[end:]])


@rule("unflatten")
def unflatten(call: Call) -> Value:
    x, axis, asked = call.input, call.axis(1), call.listed(2, "sizes")
    parts = _reshaped(call, [x.axes[axis]], asked, call.shape[axis : axis + len(asked)])
    return call.rearranged(x, [*x.axes[:axis], *parts, *x.axes[axis + 1 :]])


@rule("unsqueeze")
def unsqueeze(call: Call) -> Value:
    x, axis = call.input, call.axis(1, ndim=len(call.shape))
    return call.rearranged(x, [*x.axes[:axis], fixed(1), *x.axes[axis:]])


@rule("squeeze")
def squeeze(call: Call) -> Value:
    x = call.input
    named = (
        range(x.ndim) if call.arg(1, "dim") is None else [plain(a) % x.ndim for a in call.listed(1, "dim")]
    )
    dropped = [axis for axis in named if x.shape[axis] == 1]
    for axis in dropped:
        hold(x.axes[axis], BROADCAST)
    return call.rearranged(x, [layout for axis, layout in enumerate(x.axes) if axis not in dropped])


def _permuted(call: Call, order: Sequence[int]) -> Value:
    return call.rearranged(call.input, [call.input.axes[plain(axis)] for axis in order])


@rule("permute")
def permute(call: Call) -> Value:
    return _permuted(call, call.listed(1, "dims"))


@rule("t T")
def reverse_axes(call: Call) -> Value:
    return _permuted(call, range(call.input.ndim)[::-1])


@rule("transpose swapaxes swapdims mT")
def transpose(call: Call) -> Value:
    a, b = call.axis(1, "dim0", "axis0", default=-2), call.axis(2, "dim1", "axis1", default=-1)
    return _permuted(call, [{a: b, b: a}.get(axis, axis) for axis in range(call.input.ndim)])


@rule("movedim moveaxis")
def move_axis(call: Call) -> Value:
    order = list(range(call.input.ndim))
    order.insert(call.axis(2, "destination"), order.pop(call.axis(1, "source")))
    return _permuted(call, order)


def _padded_axes(call: Call) -> list[Layout]:
    return [*(fixed(1) for _ in range(len(call.shape) - call.input.ndim)), *call.input.axes]


@rule("expand broadcast_to")
def expand(call: Call) -> Value:
    axes = _padded_axes(call)
    for index, size in enumerate(call.sizes(1, "size")):
        if plain(size) == -1:
            continue
        if axes[index].size == 1 and (plain(size) != 1 or is_held(axes[index])):
            hold(axes[index], BROADCAST)
            axes[index] = call.sized(size)
        else:
            call.require_size(axes[index], size)
    return call.rearranged(call.input, axes)


@rule("expand_as")
def expand_as(call: Call) -> Value:
    return call.rearranged(call.input, call.broadcast(call.arg(1, "other").axes, call.input.axes))


@rule("repeat tile")
def repeat(call: Call) -> Value:
    axes, counts = _padded_axes(call), call.listed(1, "repeats", "dims")
    counts = [1] * (len(axes) - len(counts)) + counts
    return call.rearranged(
        call.input, [product([call.sized(n), a]) for n, a in zip(counts, axes, strict=True)]
    )


@rule("repeat_interleave")
def repeat_each(call: Call) -> Value:
    x, count, axis = call.input, call.arg(1, "repeats"), call.axis(2)
    if isinstance(count, Value):
        (repeated,) = call.positions([x.axes[axis], *count.axes], [call.shape[axis]])
        return call.value([*x.axes[:axis], repeated, *x.axes[axis + 1 :]], Flow([[x]], [count]))
    return call.rearranged(
        x, [*x.axes[:axis], product([x.axes[axis], call.sized(count)]), *x.axes[axis + 1 :]]
    )
