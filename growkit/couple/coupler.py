"""Run the rules over a trace."""

from torch import fx, nn

from growkit.couple import rules  # noqa: F401  (fills the table)
from growkit.couple.call import Call, Unsupported
from growkit.couple.declared import declared_sizes
from growkit.couple.holds import MODEL_INPUT, MODEL_OUTPUT, POSITION, Cause, Hold
from growkit.couple.layout import Dim, Layout, fixed, hold
from growkit.couple.rules.table import RULES
from growkit.couple.values import Coupling, Flow, Leaf, Value
from growkit.trace.recorder import Trace


def whole_module_types() -> list[type]:
    """The module classes that have a rule of their own, and so are traced as one operation."""
    return [key for key in RULES if isinstance(key, type) and issubclass(key, nn.Module)]


def couple(trace: Trace, *, open_inputs: bool = False, open_outputs: bool = False) -> Coupling:
    """The model's inputs and outputs keep their sizes, unless they are `open`."""
    coupling = Coupling(guards=list(trace.guards), numbers=trace.numbers)
    parameters = set(trace.parameters)
    for node in trace.graph.nodes:
        if node.op == "placeholder":
            _add_input(coupling, node, open_inputs)
        elif node.op == "get_attr":
            _add_state(coupling, node, node.target in parameters)
        elif "operation" in node.meta:
            _apply_rule(coupling, node)
    for node in trace.outputs:
        value = coupling.values[node]
        value.is_output = True
        coupling.outputs.append(value)
        for axis in () if open_outputs else value.axes:
            hold(axis, MODEL_OUTPUT)
    coupling.declared = declared_sizes(trace.modules, coupling)
    return coupling


def _keep(coupling: Coupling, node: fx.Node, value: Value) -> Value:
    value.node = node
    coupling.values[node] = value
    return value


def _add_input(coupling: Coupling, node: fx.Node, is_open: bool) -> None:
    shape = node.meta["shape"]
    is_open = is_open and node.meta["dtype"].is_floating_point
    axes = [
        Dim(size, None if is_open and (axis or len(shape) == 1) else MODEL_INPUT)
        for axis, size in enumerate(shape)
    ]
    coupling.inputs.append(_keep(coupling, node, coupling.new_value(axes, None, static=False)))


def _add_state(coupling: Coupling, node: fx.Node, trainable: bool) -> None:
    if node.meta.get("unknown"):
        where = node.meta["module"] or "the top module"
        why = Hold(Cause.NO_RULE, f"it meets a tensor of unknown origin in {where}")
        _keep(
            coupling, node, coupling.new_value([fixed(size, why) for size in node.meta["shape"]], Flow([[1]]))
        )
        return
    axes: list[Layout] = [Dim(size, None if size else POSITION) for size in node.meta["shape"]]
    value = _keep(coupling, node, coupling.new_value(axes, None))
    value.leaf = coupling.leaves[str(node.target)] = Leaf(str(node.target), axes, trainable)


def _apply_rule(coupling: Coupling, node: fx.Node) -> None:
    call = Call(coupling, node)
    rule = RULES.get(node.target) or (None if isinstance(node.target, type) else RULES.get(call.name))
    try:
        if rule is None:
            raise Unsupported
        outcome = rule(call)
        values = [outcome] if isinstance(outcome, Value) else list(outcome)
        if [tuple(value.shape) for value in values] != [result.meta["shape"] for result in call.results]:
            raise Unsupported
    except (Unsupported, AttributeError, IndexError, KeyError, TypeError, ValueError):
        # Torch functions have many overloads. One that a rule misreads is treated as unknown.
        form = "has no rule" if rule is None else "has no rule for this form of the call"
        values = call.hold_everything(call.because(Cause.NO_RULE, form))
    call.pin_unclaimed()
    for result, value in zip(call.results, values, strict=True):
        _keep(coupling, result, value)
    # A tensor that is filled from the input through a view of it is no constant any more.
    if "writes_into" in node.meta and not (base := coupling.values[node.meta["writes_into"]]).leaf:
        base.static &= values[0].static
