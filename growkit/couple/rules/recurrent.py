"""LSTM, GRU and plain RNN kernels, their cells, and packed sequences."""

from collections.abc import Sequence

from growkit.couple.call import Call, Unsupported, give_role, values_in
from growkit.couple.holds import POSITION
from growkit.couple.layout import Layout, fixed, hold, product
from growkit.couple.rules.table import rule
from growkit.couple.values import Flow, Role, Value
from growkit.trace.sizes import plain


def _cell(call: Call, x: Value, states: Sequence[Value], weights: Sequence[Value], hidden: Layout) -> Value:
    """The hidden state of one layer in one direction, from its two matrices and their biases."""
    for weight in weights:
        gates, gate = call.divide(weight.axes[0], weight.shape[0] // hidden.size)
        hold(gates, POSITION)
        call.unify(hidden, gate)
    for bias in weights[2:]:
        give_role(bias, Role.SHIFT)
    flow = Flow([[1]], [call.linear(x, weights[0], None), *states, *weights[2:]])
    state = call.value([*x.axes[:-1], hidden], flow)
    state.flow = Flow(flow.terms, [*flow.gates, call.linear(state, weights[1], None)])
    return state


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(call: Call) -> list[Value]:
    is_packed = not isinstance(call.args[3], bool)
    x, (states, weights, has_biases, layers) = call.input, call.args[1 + is_packed : 5 + is_packed]
    states, directions = values_in(states), 1 + call.args[7 + is_packed]
    each = 4 if has_biases else 2
    if len(weights) != each * directions * plain(layers):
        raise Unsupported  # An LSTM with projections.
    hidden = call.unify(*(state.axes[-1] for state in states))
    for value in (x, *states):
        call.positions(value.axes[:-1], ())
    cells: list[Value] = []
    for start in range(0, len(weights), each * directions):
        offsets = range(start, start + each * directions, each)
        layer = [_cell(call, x, states, weights[offset : offset + each], hidden) for offset in offsets]
        cells += layer
        x = call.value([*x.axes[:-1], product([fixed(directions), hidden])], Flow([[1]], layer))
    return [x, *(call.value(state.axes, Flow([[1]], cells)) for state in states)]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def recurrent_cell(call: Call) -> list[Value]:
    states = values_in(call.args[1])
    hidden = call.unify(*(state.axes[-1] for state in states))
    return [_cell(call, call.input, states, values_in(call.args[2:]), hidden)] * len(call.results)


@rule("pack_padded_sequence pad_packed_sequence")
def packing(call: Call) -> list[Value]:
    x = call.input
    old, new = (2, 1) if call.name.startswith("pack") else (1, 2)
    steps = call.positions([*x.axes[:old], *call.args[1].axes], call.shape[:new])
    lengths = call.value([fixed(size) for size in call.results[1].meta["shape"]], Flow([[1]]))
    return [call.rearranged(x, [*steps, *x.axes[old:]]), lengths]
