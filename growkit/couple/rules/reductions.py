"""Operations that combine the entries of an axis without a weight."""

import math
from collections.abc import Sequence

from growkit.couple.call import Call, Unsupported
from growkit.couple.holds import Cause
from growkit.couple.layout import Layout, fixed, hold
from growkit.couple.rules import elementwise
from growkit.couple.rules.table import rule
from growkit.couple.values import Flow, Mixing, Port, Value
from growkit.trace.sizes import plain


def _reduced_axes(call: Call, position: int) -> list[int]:
    axes = call.arg(position, "dim", "axis")
    if axes is None or isinstance(axes, bool) or axes in ((), []) or not call.input.ndim:
        return list(range(call.input.ndim))
    return [plain(axis) % call.input.ndim for axis in (axes if isinstance(axes, tuple | list) else [axes])]


def _remaining(call: Call, reduced: list[int]) -> list[Layout]:
    x = call.input
    if len(call.shape) == x.ndim:
        return [fixed(1) if index in reduced else axis for index, axis in enumerate(x.axes)]
    return [axis for index, axis in enumerate(x.axes) if index not in reduced]


def _reduce(call: Call, kind: Mixing | None, flow: Flow, position: int = 1) -> Value:
    x, reduced = call.input, _reduced_axes(call, position)
    flow.summed = [(x, axis, x.axes[axis]) for axis in reduced]
    result = call.value(_remaining(call, reduced), flow)
    for axis in reduced:
        if kind is None:
            _no_fill(call, axis)
        else:
            call.mix(kind, Port(x, axis), result)
    return result


def _no_fill(call: Call, axis: int) -> None:
    hold(call.input.axes[axis], call.because(Cause.NO_FILL, "runs across these channels"))


@rule("sum nansum mean")
def total(call: Call) -> Value:
    return _reduce(call, Mixing.MEAN if call.name == "mean" else Mixing.SUM, Flow([[call.input]]))


@rule("norm linalg_norm linalg_vector_norm")
def length(call: Call) -> Value:
    order = call.arg(1, "p", "ord")
    is_entrywise = call.name != "linalg_norm" or order is None or len(_reduced_axes(call, 2)) == 1
    if order == "nuc" or not is_entrywise or (isinstance(order, int | float) and order <= 0):
        raise Unsupported
    return _reduce(call, Mixing.SUM, Flow([[call.input]], [call.input]), position=2)


@rule("var std var_mean std_mean")
def spread(call: Call) -> list[Value]:
    x = call.input
    flag = call.args[1] if len(call.args) > 1 and isinstance(call.args[1], bool) else call.arg(2, "unbiased")
    correction = call.kwargs.get("correction", flag is None or flag)
    sizes = [x.shape[axis] for axis in _reduced_axes(call, 1)]
    kind = Mixing.VARIANCE if math.prod(sizes) == max(sizes) else None if correction else Mixing.MOMENTS
    result = _reduce(call, kind or (Mixing.MOMENTS if x.leaf else None), Flow([[x]], [x]))
    for mix in call.coupling.mixes[-len(sizes) :]:
        if mix.result is result:
            mix.correction = int(correction)
    if call.name.startswith("std"):
        result = call.value(result.axes, Flow([[result]], [result], gate_power=-0.5))
    return [result, _reduce(call, Mixing.MEAN, Flow([[x]]))] if call.name.endswith("mean") else [result]


@rule("max min amax amin")
def extreme(call: Call) -> Value | Sequence[Value]:
    x = call.input
    if isinstance(call.arg(1, "other"), Value):
        return elementwise.any_function(call)
    result = _reduce(call, Mixing.EXTREME, Flow([[x]], [x]))
    if len(call.results) == 1:
        return result
    if call.results[1].users:
        return [result, _reduce(call, None, Flow([[1]], [x]))]
    return [result, call.value(result.axes, Flow([[1]]))]


@rule("prod logsumexp argmax argmin all any median count_nonzero")
def other_reduction(call: Call) -> list[Value]:
    return [_reduce(call, None, Flow([[1]], [call.input])) for _ in call.results]


@rule("softmax log_softmax softmin special_softmax cumsum cumprod logcumsumexp")
def along_axis(call: Call) -> Value:
    x = call.input
    _no_fill(call, call.axis(1))
    return call.value(x.axes, Flow([[x]]) if call.name == "cumsum" else Flow([[1]], [x]))


@rule("topk sort argsort")
def ranked(call: Call) -> list[Value]:
    x, axis = call.input, call.axis(2 if call.name == "topk" else 1, default=-1)
    _no_fill(call, axis)
    axes = [*x.axes[:axis], fixed(call.shape[axis]), *x.axes[axis + 1 :]]
    return [call.value(axes, Flow([[1]], [x])) for _ in call.results]
