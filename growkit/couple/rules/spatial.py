"""Pooling, padding and resampling: each channel is treated by itself."""

import re

from growkit.couple.call import Call, Unsupported
from growkit.couple.holds import POSITION, Cause
from growkit.couple.layout import Layout, concat, fixed, hold, is_held, product
from growkit.couple.rules.table import rule
from growkit.couple.unify import divide
from growkit.couple.values import Flow, Value
from growkit.trace.sizes import plain

_POOLS = " ".join(
    f"{kind}_pool{rank}d{suffix}"
    for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg", "fractional_max")
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")
)


def _resampled(call: Call, kept: int) -> list[Layout]:
    x = call.input
    for axis in x.axes[kept:]:
        hold(axis, call.because(Cause.NO_FILL, "slides across these channels"))
    return [*x.axes[:kept], *map(fixed, call.shape[kept:])]


@rule(f"{_POOLS} max_unpool1d max_unpool2d max_unpool3d")
def pool(call: Call) -> list[Value]:
    x, rank = call.input, int(re.findall(r"pool(\d)", call.name)[0])
    gates = [] if "avg" in call.name else [x]
    if "unpool" in call.name:
        gates.append(call.arg(1, "indices"))
        call.broadcast(x.axes, gates[1].axes)
    axes = _resampled(call, x.ndim - rank)
    return [call.value(axes, Flow([[x]], gates)) for _ in call.results]


@rule("interpolate")
def interpolate(call: Call) -> Value:
    return call.rearranged(call.input, _resampled(call, 2))


@rule("grid_sample")
def grid_sample(call: Call) -> Value:
    grid = call.arg(1, "grid")
    call.unify(call.input.axes[0], grid.axes[0])
    call.positions(grid.axes[1:], ())
    return call.value(_resampled(call, 2), Flow([[call.input]], [grid]))


@rule("torchvision.roi_align torchvision.roi_pool")
def regions(call: Call) -> list[Value]:
    x, boxes = call.args[:2]
    count, height, width = call.positions(
        [x.axes[0], *x.axes[2:], *boxes.axes], call.shape[:1] + call.shape[2:]
    )
    flow = Flow([[x]], [x, boxes])
    return [call.value([count, x.axes[1], height, width], flow) for _ in call.results]


@rule("pad")
def pad(call: Call) -> Value:
    x, amounts = call.input, call.arg(1, "pad")
    constant = call.arg(2, "mode", default="constant") == "constant"
    axes = list(x.axes)
    for index in range(len(amounts) // 2):
        axis, before, after = x.ndim - 1 - index, amounts[2 * index], amounts[2 * index + 1]
        if not isinstance(before, int) or not isinstance(after, int):
            raise Unsupported
        if constant and min(plain(before), plain(after)) >= 0 and not is_held(axes[axis]):
            ends = [call.sized(amount) if plain(amount) else fixed(0) for amount in (before, after)]
            axes[axis] = concat([ends[0], axes[axis], ends[1]])
        elif plain(before) or plain(after):
            hold(axes[axis], call.because(Cause.NO_FILL, "crops or reflects these channels"))
            axes[axis] = fixed(call.shape[axis])
    filler = call.arg(3, "value")
    return call.value(axes, Flow([[x], [filler]] if filler else [[x]]))


@rule("pixel_shuffle")
def pixel_shuffle(call: Call) -> Value:
    x = call.input
    channels, block = divide(x.axes[-3], call.shape[-3], call.clash)
    return call.rearranged(
        x, [*x.axes[:-3], channels, *call.positions([block, *x.axes[-2:]], call.shape[-2:])]
    )


@rule("pixel_unshuffle")
def pixel_unshuffle(call: Call) -> Value:
    x = call.input
    channels = product([x.axes[-3], fixed(call.shape[-3] // x.shape[-3])])
    return call.rearranged(x, [*x.axes[:-3], channels, *call.positions(x.axes[-2:], call.shape[-2:])])


@rule("channel_shuffle")
def channel_shuffle(call: Call) -> Value:
    x = call.input
    groups, within = call.divide(x.axes[1], call.arg(1, "groups"))
    return call.rearranged(x, [x.axes[0], product([within, groups]), *x.axes[2:]])


@rule("unfold")
def patches(call: Call) -> Value:
    x = call.input
    if len(call.shape) > x.ndim:  # Tensor.unfold, which slides a window along one axis.
        axis = call.axis(1, "dimension")
        count, window = call.positions([x.axes[axis]], [call.shape[axis], call.shape[-1]])
        return call.rearranged(x, [*x.axes[:axis], count, *x.axes[axis + 1 :], window])
    taps, count = call.positions(x.axes[-2:], [call.shape[-2] // x.shape[-3], call.shape[-1]])
    return call.rearranged(x, [*x.axes[:-3], product([x.axes[-3], taps]), count])


@rule("fold")
def from_patches(call: Call) -> Value:
    x = call.input
    channels, taps = divide(x.axes[-2], call.shape[-3], call.clash)
    return call.rearranged(x, [*x.axes[:-2], channels, *call.positions([taps, x.axes[-1]], call.shape[-2:])])


@rule("roll flip")
def reorder(call: Call) -> Value:
    x = call.input
    axes = call.listed(1, "dims") if call.name == "flip" else call.listed(2, "dims")
    for axis in axes:
        hold(x.axes[plain(axis)], call.because(Cause.NO_FILL, "reorders these channels"))
    return call.rearranged(x, x.axes)


@rule("tril triu")
def triangle(call: Call) -> Value:
    for axis in call.input.axes[-2:]:
        hold(axis, POSITION)
    return call.rearranged(call.input, call.input.axes)
