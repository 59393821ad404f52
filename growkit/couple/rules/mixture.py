"""The layers of growkit's own mixture of experts, each as one operation."""

from growkit.couple.call import Call
from growkit.couple.rules.table import RULES
from growkit.couple.values import Port, Value
from growkit.mixture.layers import ExpertLinear


def expert_linear(call: Call) -> Value:
    """For channels it is a linear layer. Its router is one more that reads them."""
    x, weight, bias = call.input, call.kwargs["weight"], call.kwargs.get("bias")
    axis = call.coupling.numbers[f"{call.module}.axis"]
    call.positions([own for index, own in enumerate(x.axes) if index != x.ndim + axis], ())
    axes = call.positions(weight.axes[:1], call.shape)
    read = Port(x, x.ndim + axis)
    if router := call.kwargs.get("router.weight"):
        sums = [(call.unify(read.layout, router.axes[1]), [read, Port(router, 1)])]
        call.contract(call.positions(router.axes[:1], router.shape[:1]), [x, router], sums)
    if bias:
        call.positions(bias.axes[:1], ())
        call.unify(weight.axes[1], bias.axes[1])
    axes[axis] = weight.axes[1]
    sums = [(call.unify(read.layout, weight.axes[2]), [read, Port(weight, 2)])]
    result = call.contract(axes, [x, weight], sums, Port(bias, 1) if bias else None)
    for each in (weight, bias):
        if each and each.leaf:
            each.leaf.fan_in = weight.shape[2]
    return result


RULES[ExpertLinear] = expert_linear
