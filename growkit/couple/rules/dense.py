"""Operations that sum over channels with a weight: linear maps, convolutions, matmul, einsum."""

import math
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from growkit.couple.call import Call, Unsupported, give_role, values_in
from growkit.couple.holds import HEAD_SIZE, POSITION
from growkit.couple.layout import Layout, fixed, hold, is_held, product
from growkit.couple.rules.table import rule
from growkit.couple.values import Flow, Heads, Mixing, Port, Role, Value
from growkit.trace.sizes import plain


@rule("linear")
def linear(call: Call) -> Value:
    return call.linear(call.input, call.arg(1, "weight"), call.arg(2, "bias"))


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(call: Call) -> Value:
    x, weight, bias = call.input, call.arg(1, "weight"), call.arg(2, "bias")
    return _convolve(call, x, weight, bias, call.arg(6, "groups", default=1), "transpose" in call.name)


def _convolve(
    call: Call, x: Value, weight: Value, bias: Value | None, groups: int, transposed: bool
) -> Value:
    rank = weight.ndim - 2
    channel = x.ndim - rank - 1
    read, written = (0, 1) if transposed else (1, 0)
    summed, out = x.axes[channel], weight.axes[written]
    if plain(groups) == 1:
        call.unify(summed, weight.axes[read])
    elif weight.shape[:2] == [plain(groups), 1]:
        hold(weight.axes[1], POSITION)
        out, summed = weight.axes[0], fixed(1)
        call.require_size(call.unify(x.axes[channel], out), groups)
    else:
        count, summed = call.divide(summed, groups)
        if summed.size == 1:
            hold(summed, POSITION)
        if transposed:
            call.unify(x.axes[channel], weight.axes[0])
            out = product([count, out])
        else:
            call.unify(summed, weight.axes[1])
            call.unify(count, call.divide(out, groups)[0])
    if bias is not None:
        call.unify(out, bias.axes[0])
    spatial = call.positions([*x.axes[channel + 1 :], *weight.axes[2:]], call.shape[channel + 1 :])
    sums = [(summed, [Port(x, channel), Port(weight, read)])]
    axes = [*x.axes[:channel], out, *spatial]
    result = call.contract(axes, [x, weight], sums, Port(bias, 0) if bias else None)
    call.note_computed(weight, out)
    if transposed and weight.leaf and not weight.leaf.written_axes:
        weight.leaf.written_axes.add(0)
        weight.leaf.fan_in = math.prod(weight.shape) // out.size
    return result


@rule("torchvision.deform_conv2d")
def deformable_convolution(call: Call) -> Value:
    x, weight, offset, mask, bias = call.args[:5]
    if call.args[12] != 1:
        raise Unsupported
    call.positions([*offset.axes, *mask.axes], ())
    return _convolve(call, x, weight, bias, call.args[11], transposed=False)


def _einsum(call: Call, inputs: Sequence[str], output: str, operands: Sequence[Value]) -> Value:
    ports: dict[str, list[Port]] = {}
    for letters, operand in zip(inputs, operands, strict=True):
        if len(set(letters)) != len(letters):
            raise Unsupported
        for axis, letter in enumerate(letters):
            ports.setdefault(letter, []).append(Port(operand, axis))
    layouts: dict[str, Layout] = {}
    for letter, users in ports.items():
        # A weight's own layout comes first, which is how its axes are recognised in the result.
        ordered = sorted(users, key=lambda port: port.value.leaf is None)
        layouts[letter] = call.broadcast(*([port.layout] for port in ordered))[0]
    batch = [letter for letter in output if len(ports[letter]) > 1]
    has_heads = len(batch) > 1 or any(not is_held(layouts[letter]) for letter in batch)
    has_heads &= call.coupling.heads is Heads.WHOLE
    sums = []
    for letter, users in ports.items():
        if letter not in output:
            if has_heads and sum(not port.value.static for port in users) > 1:
                hold(layouts[letter], HEAD_SIZE)
            sums.append((layouts[letter], [p for p in users if p.layout.size == layouts[letter].size]))
    return call.contract([layouts[letter] for letter in output], operands, sums)


@rule("einsum")
def einsum(call: Call) -> Value:
    equation, *operands = call.args
    if not isinstance(equation, str):
        raise Unsupported
    if isinstance(operands[0], tuple | list):
        operands = list(operands[0])
    left, arrow, output = re.sub(r"\s", "", equation).partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    digits = "0123456789"
    inputs, widest = [], 0
    for letters, operand in zip(left.split(","), operands, strict=True):
        covered = operand.ndim - len(letters.replace("...", ""))
        widest = max(widest, covered)
        inputs.append(letters.replace("...", digits[len(digits) - covered :]))
    return _einsum(call, inputs, output.replace("...", digits[len(digits) - widest :]), operands)


def _matmul(call: Call, a: Value, b: Value) -> Value:
    batch = ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    inputs = [f"{batch}{rows}k"[-a.ndim :], f"{batch}k{columns}"[-b.ndim :] if columns else "k"]
    return _einsum(call, inputs, batch + rows + columns, [a, b])


@rule("matmul mm bmm mv dot vdot spmm sparse_mm")
def matmul(call: Call) -> Value:
    return _matmul(call, call.input, call.arg(1, "other", "mat2", "vec"))


@rule("addmm baddbmm addmv")
def matmul_plus(call: Call) -> Value:
    result = _matmul(call, call.arg(1, "mat1", "batch1", "mat"), call.arg(2, "mat2", "batch2", "vec"))
    total = call.sum_of_products([result], [call.input])
    result.node = call.node  # New biases are zero, so the call's result shows what the weight writes.
    return total


@rule("grouped_mm")
def matmul_by_expert(call: Call) -> Value:
    """Runs of rows, each with its own matrix."""
    x, weights = call.args[:2]
    if (x.ndim, weights.ndim) != (2, 3) or call.kwargs.get("bias"):
        raise Unsupported
    call.positions([x.axes[0], weights.axes[0], *call.arg(2, "offs").axes], ())
    sums = [(call.unify(x.axes[1], weights.axes[1]), [Port(x, 1), Port(weights, 1)])]
    result = call.contract([x.axes[0], weights.axes[2]], [x, weights], sums)
    if weights.leaf:
        weights.leaf.fan_in = weights.shape[1]
    return result


@rule("outer")
def outer(call: Call) -> Value:
    a, b = call.input, call.arg(1, "vec2")
    return call.value([*a.axes, *b.axes], Flow([[a, b]]))


def _table(call: Call, padding: Any) -> Value:
    table = call.arg(1, "weight")
    if call.arg(3, "max_norm") is not None:
        raise Unsupported
    give_role(table, Role.TABLE)
    if table.leaf:
        table.leaf.written_axes.add(1)
        if padding is not None:
            table.leaf.padding_row = plain(padding) % table.shape[0]
    return table


@rule("embedding")
def embedding(call: Call) -> Value:
    ids, table = call.input, _table(call, call.arg(2, "padding_idx"))
    # Rows are left free: a tied output layer may add some.
    return call.value([*ids.axes, table.axes[1]], Flow([[table]], [ids], summed=[(table, 0, table.axes[0])]))


@rule("embedding_bag")
def embedding_bag(call: Call) -> Value:
    table = _table(call, call.arg(10, "padding_idx"))
    gates = values_in([call.input, call.arg(2, "offsets"), call.arg(8, "per_sample_weights")])
    (bags,) = call.positions([axis for gate in gates for axis in gate.axes], call.shape[:1])
    gates += [table] * (call.arg(6, "mode") == "max")
    return call.value([bags, table.axes[1]], Flow([[table]], gates, summed=[(table, 0, table.axes[0])]))


@rule("weight_norm")
def weight_norm(call: Call) -> Value:
    direction, gain, kept = call.args[0], call.args[1], plain(call.arg(2, "dim", default=0))
    give_role(gain, Role.SCALE)
    norm_axes = [axis if index == kept else fixed(1) for index, axis in enumerate(direction.axes)]
    norm = call.value(norm_axes, Flow([[1]], [direction]))
    for index in range(direction.ndim):
        if index != kept:
            call.mix(Mixing.SUM, Port(direction, index), norm)
    # The gain comes first: to silence a row, zero its gain, since a zero direction has no norm.
    result = call.combined(Flow([[gain, direction]], [norm]))
    result.axes, result.leaf = list(direction.axes), direction.leaf
    return result
