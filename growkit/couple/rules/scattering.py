"""Writing entries to the places that an index names, as graph networks do with their messages."""

from typing import Any

from growkit.couple.call import Call, values_in
from growkit.couple.holds import Cause
from growkit.couple.layout import fixed, hold
from growkit.couple.rules.indexing import assigned
from growkit.couple.rules.table import rule
from growkit.couple.values import Flow, Value

_LINEAR = (None, "add", "sum", "mean")
_EXTREME = ("amax", "amin", "max", "min")


def _reduced(parts: list[Any], indices: list[Value], reduction: Any) -> Flow:
    terms = [[part] for part in parts]
    if reduction in _LINEAR:
        return Flow(terms, indices)
    # An extreme of zeros is zero and passes gradient on; a product of zeros passes none.
    return Flow(terms if reduction in _EXTREME else [[1]], [*values_in(parts), *indices])


def _along(call: Call, axis: int, tensors: list[Value]) -> None:
    """The index moves entries along `axis`; the other axes are the same in all the tensors."""
    for place, column in enumerate(zip(*(tensor.axes for tensor in tensors), strict=True)):
        if place != axis:
            call.unify(*column)
        for layout in column if place == axis else ():
            hold(layout, call.because(Cause.NO_FILL, "places channels by index"))


@rule("scatter scatter_add scatter_reduce")
def scatter(call: Call) -> Value:
    x, index, source = call.input, call.arg(2, "index"), call.arg(3, "src", "value")
    _along(call, call.axis(1), values_in([x, index, source]))
    return call.value(x.axes, _reduced([x, source], [index], call.arg(4, "reduce")))


@rule("index_add index_copy index_reduce index_fill")
def at_index(call: Call) -> Value:
    x, index, source = call.input, call.arg(2, "index"), call.arg(3, "source", "tensor", "value")
    call.positions(index.axes, ())
    _along(call, call.axis(1), [tensor for tensor in values_in([x, source]) if tensor.ndim])
    reduction = call.arg(4, "reduce") if call.name == "index_reduce" else None
    return call.value(x.axes, _reduced([x, source], [index], reduction))


@rule("index_put")
def index_put(call: Call) -> Value:
    return assigned(call, call.input, tuple(call.arg(1, "indices")), call.arg(2, "values"))


@rule("segment_reduce")
def segment_reduce(call: Call) -> Value:
    x, axis = call.arg(0, "data"), call.kwargs.get("axis", 0)
    bounds = values_in([call.kwargs.get(name) for name in ("lengths", "indices", "offsets")])
    call.positions([*x.axes[: axis + 1], *(layout for bound in bounds for layout in bound.axes)], ())
    parts = [x, call.kwargs["initial"]] if call.kwargs.get("initial") else [x]
    axes = [*map(fixed, call.shape[: axis + 1]), *x.axes[axis + 1 :]]
    return call.value(axes, _reduced(parts, bounds, call.arg(1, "reduce")))
