"""Activations and broadcasting arithmetic."""

from typing import Any

from growkit.couple.call import Call, give_role, values_in
from growkit.couple.holds import BROADCAST, POSITION
from growkit.couple.layout import hold
from growkit.couple.rules.table import rule
from growkit.couple.values import Centred, Flow, Mixing, Role, Value
from growkit.trace.sizes import Attribute, TracedFloat, plain


@rule("""
    clone contiguous detach data to type type_as float double half bfloat16 cpu cuda long int bool
    requires_grad neg negative positive pin_memory dropout dropout1d dropout2d dropout3d alpha_dropout
    feature_alpha_dropout nan_to_num
""")
def unchanged(call: Call) -> Value:
    return call.rearranged(call.input, call.input.axes)


def _function_of_input(call: Call, *, keeps_zero: bool, **flow: Any) -> Value:
    operands = values_in((call.args, call.kwargs))
    for operand in operands:
        give_role(operand, Role.OTHER)
    return call.combined(Flow([[call.input if keeps_zero else 1]], operands, **flow))


@rule("""
    gelu silu mish tanh hardswish hardtanh leaky_relu rrelu elu selu celu softsign sin tan sinh asin atan
    asinh atanh erf special_erf expm1 log1p
""")
def smooth_through_zero(call: Call) -> Value:
    relu6 = call.name == "hardtanh" and call.arg(1, "min_val", default=-1) >= 0
    return _function_of_input(call, keeps_zero=True, flat_at_zero=relu6)


@rule("relu relu6 abs absolute sign sgn round floor ceil trunc tanhshrink softshrink hardshrink")
def flat_at_zero(call: Call) -> Value:
    return _function_of_input(call, keeps_zero=True, flat_at_zero=True)


@rule("""
    sigmoid special_expit hardsigmoid softplus log_sigmoid logsigmoid exp exp2 log log2 log10 cos cosh acos
    erfc logit threshold clamp clip clamp_min clamp_max maximum minimum fmax fmin atan2 rpow remainder fmod
    mod floordiv floor_divide eq ne lt le gt ge greater less isnan isinf isfinite logical_not logical_and
    logical_or logical_xor invert and or xor iand ior bitwise_and bitwise_or bitwise_not bernoulli uniform
    normal
""")
def any_function(call: Call) -> Value:
    return _function_of_input(call, keeps_zero=False)


_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


@rule("pow square sqrt rsqrt reciprocal")
def power(call: Call) -> Value:
    base, exponent = call.arg(0, "input"), _POWERS.get(call.name) or plain(call.arg(1, "exponent"))
    if not isinstance(base, Value) or isinstance(exponent, Value):
        return call.combined(Flow([[1]], values_in([base, exponent])))
    if exponent > 0:
        return _function_of_input(call, keeps_zero=True, gate_power=exponent - 1)
    return _function_of_input(call, keeps_zero=False, gate_power=exponent)


@rule("add sub subtract rsub")
def add(call: Call) -> Value:
    a, b = call.arg(0, "input"), call.arg(1, "other")
    if isinstance(b, TracedFloat) and isinstance(b.origin, Attribute):
        call.claim(b)  # An eps, which follows the width if this is part of a norm.
    if call.name != "add" and isinstance(b, Value):
        for mix in reversed(call.coupling.mixes[-8:]):
            if mix.kind is Mixing.MEAN and mix.result is b and mix.ports[0].value is a:
                return call.combined(Flow([[Centred(a, mix.ports[0].axis)]], [b], gate_power=None))
    return call.sum_of_products([a], [b])


@rule("mul multiply")
def multiply(call: Call) -> Value:
    a, b = call.arg(0, "input"), call.arg(1, "other")
    if len(values_in([a, b])) == 1 and isinstance(a, Value):
        result = call.rearranged(a, a.axes)
        if a.leaf and isinstance(b, int | float) and plain(b):
            result.scale *= plain(b)
        return result
    for mask, other in ((a, b), (b, a)):
        # A pruning mask lets new weights learn. Any other is copied, since it may keep the model causal.
        if mask.leaf and not mask.leaf.trainable and other.leaf and other.leaf.name.endswith("_orig"):
            give_role(mask, Role.UNIT)
    return call.sum_of_products([a, b])


@rule("div divide true_divide rdiv")
def divide(call: Call) -> Value:
    top, bottom = call.arg(0, "input"), call.arg(1, "other")
    if call.kwargs.get("rounding_mode"):
        return _function_of_input(call, keeps_zero=False)
    if call.name == "rdiv":
        top, bottom = bottom, top
    give_role(bottom, Role.SCALE)
    return call.combined(Flow([[top]], values_in(bottom), gate_power=-1.0))


@rule("addcmul")
def add_product(call: Call) -> Value:
    return call.sum_of_products([call.input], [call.arg(1, "tensor1"), call.arg(2, "tensor2")])


@rule("lerp")
def blend(call: Call) -> Value:
    start, end, weight = call.input, call.arg(1, "end"), call.arg(2, "weight")
    return call.sum_of_products([start], [start, weight], [end, weight])


@rule("where")
def choose(call: Call) -> Value | list[Value]:
    first, second, third = call.arg(0, "condition"), call.arg(1, "input"), call.arg(2, "other")
    if third is None:
        return call.hold_everything(POSITION)
    is_method = getattr(call.node.target, "__objclass__", None) is not None
    condition, chosen = (second, first) if is_method else (first, second)
    return call.combined(Flow([[chosen], [third]], [condition]))


@rule("masked_fill")
def masked_fill(call: Call) -> Value:
    return call.combined(Flow([[call.input], [call.arg(2, "value")]], [call.arg(1, "mask")]))


@rule("copy")
def overwrite(call: Call) -> Value:
    source = call.arg(1, "src", "other")
    return call.value(call.broadcast(call.input.axes, source.axes), Flow([[source]]))


@rule("prelu")
def prelu(call: Call) -> Value:
    x, slope = call.input, call.arg(1, "weight")
    give_role(slope, Role.OTHER)
    if slope.shape in ([], [1]):
        for axis in slope.axes:
            hold(axis, BROADCAST)
    else:
        call.unify(x.axes[1], slope.axes[0])
    return call.value(x.axes, Flow([[x]], [x, slope]))


@rule("glu")
def gated_halves(call: Call) -> Value:
    x, axis = call.input, call.axis(1, default=-1)
    halves, half = call.divide(x.axes[axis], 2)
    hold(halves, POSITION)
    return call.value([*x.axes[:axis], half, *x.axes[axis + 1 :]], Flow([[x]], [x]))
