"""Normalisation layers. Those spelled out in arithmetic are followed one operation at a time."""

import torch

from growkit.couple.call import Call, give_role
from growkit.couple.holds import GROUP_SIZE, Cause
from growkit.couple.layout import hold
from growkit.couple.rules.table import rule
from growkit.couple.values import Centred, Flow, Heads, Mix, Mixing, Port, Role, Value
from growkit.trace.attributes import join
from growkit.trace.sizes import Attribute, traced


def _per_channel(
    call: Call, weight: Value | None, bias: Value | None, mean: Value | None, variance: Value | None
) -> Value:
    x = call.input
    for vector, role in ((weight, Role.UNIT), (bias, Role.SHIFT), (mean, Role.BIAS), (variance, Role.UNIT)):
        if vector is not None:
            give_role(vector, role)
            call.unify(x.axes[1], vector.axes[0])
    gates = [value for value in (x, mean, variance) if value is not None]
    return call.value(x.axes, Flow([[weight or x], *([[bias]] if bias else [])], gates))


@rule("batch_norm instance_norm")
def batch_norm(call: Call) -> Value:
    x = call.input
    mean, variance = call.arg(1, "running_mean"), call.arg(2, "running_var")
    if x.leaf and x.leaf.trainable and mean is None and x.shape[0] == 1:
        # A way to standardise the rows of a weight.
        result = _per_channel(call, call.arg(3, "weight"), call.arg(4, "bias"), None, None)
        result.leaf = x.leaf
        for place in range(2, x.ndim):
            call.mix(Mixing.MOMENTS, Port(x, place), result)
        return result
    why = call.because(Cause.NO_FILL, "takes statistics across it")
    for axis in (*x.axes[2:], *(x.axes[:1] if call.name == "batch_norm" else ())):
        hold(axis, why)
    return _per_channel(call, call.arg(3, "weight"), call.arg(4, "bias"), mean, variance)


@rule("group_norm")
def group_norm(call: Call) -> Value:
    x = call.input
    _, group = call.divide(x.axes[1], call.arg(1, "num_groups"))
    call.positions(x.axes[2:], ())
    result = _per_channel(call, call.arg(2, "weight"), call.arg(3, "bias"), None, None)
    if call.coupling.heads is Heads.WHOLE:
        hold(group, GROUP_SIZE)
    else:
        call.coupling.mixes.append(Mix(Mixing.MOMENTS, group, [Port(x, 1)], result, call.where))
    return result


@rule("layer_norm rms_norm")
def layer_norm(call: Call) -> Value:
    x, shape, weight = call.input, call.arg(1, "normalized_shape"), call.arg(2, "weight")
    centres = call.name == "layer_norm"
    bias = call.arg(3, "bias") if centres else None
    eps = call.arg(4, "eps", default=1e-5) if centres else call.arg(3, "eps")
    if eps is None:
        eps = torch.finfo(torch.promote_types(call.node.meta["dtype"], torch.float32)).eps
        if call.coupling.numbers.get(path := join(call.module, "eps"), 0) is None:
            eps = traced(eps, Attribute(path))
    call.claim(eps)
    axes = range(x.ndim - len(shape), x.ndim)
    result = call.value(x.axes, Flow([[Centred(x, x.ndim - 1) if centres else x]], [x]))
    result.leaf = x.leaf
    kind = Mixing.RMS_NORM if not centres else Mixing.LAYER_NORM if len(shape) == 1 else Mixing.MOMENTS
    for axis, size in zip(axes, shape, strict=True):
        call.require_size(x.axes[axis], size)
        call.mix(kind, Port(x, axis), result, eps)
    for vector in (weight, bias):
        for axis, layout in zip(axes, vector.axes if vector else (), strict=False):
            call.unify(x.axes[axis], layout)
    if weight is None and bias is None:
        return result
    return call.sum_of_products([result, weight] if weight else [result], *([[bias]] if bias else []))


@rule("normalize")
def unit_length(call: Call) -> Value:
    x = call.input
    result = call.value(x.axes, Flow([[x]], [x]))
    result.leaf = x.leaf
    call.mix(Mixing.SUM, Port(x, call.axis(2, default=1)), result)
    return result


@rule("local_response_norm")
def neighbour_norm(call: Call) -> list[Value]:
    return call.hold_everything(call.because(Cause.NO_FILL, "mixes neighbouring channels"))
