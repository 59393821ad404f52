"""Run the rules over a trace."""

from torch import fx, nn

from growkit.couple import rules  # noqa: F401  (fills the table)
from growkit.couple.call import Call, Unsupported
from growkit.couple.declared import declared_sizes
from growkit.couple.holds import MODEL_INPUT, MODEL_OUTPUT, POSITION, Cause, Hold
from growkit.couple.layout import Dim, Layout, fixed, hold, size_of
from growkit.couple.rules.table import RULES
from growkit.couple.values import Coupling, Flow, Heads, Leaf, Value
from growkit.torch_private import spectral_weights
from growkit.trace.graph import Trace
from growkit.trace.modes import NOISES
from growkit.trace.paths import PathKind
from growkit.trace.sizes import Arithmetic, AxisOf, Origin

_FOUND = (PathKind.VARIED, PathKind.METHOD, PathKind.INNER)


def whole_module_types() -> list[type]:
    """The module classes that have a rule of their own, and so are traced as one operation."""
    return [key for key in RULES if isinstance(key, type) and issubclass(key, nn.Module)]


def couple(
    trace: Trace, *, open_inputs: bool = False, open_outputs: bool = False, heads: Heads = Heads.WHOLE
) -> Coupling:
    """The model's inputs and outputs keep their sizes, unless they are `open`."""
    coupling = Coupling(guards=list(trace.guards), numbers=trace.numbers, heads=heads)
    parameters = set(trace.parameters)
    is_training = [bool(traced.path.training) for traced in trace.paths]
    skipped = _after_the_last_layer(trace) if open_outputs else ()
    for node in trace.graph.nodes:
        if node.op == "placeholder":
            path = trace.paths[node.meta["path"]].path
            why = (
                Hold(Cause.INTERFACE, f"it is an input of {path.label}") if node.meta["path"] else MODEL_INPUT
            )
            _add_input(coupling, node, why, open_inputs or path.kind is PathKind.INNER)
        elif node.op == "get_attr":
            _add_state(coupling, node, node.target in parameters)
        elif "operation" in node.meta and node not in skipped:
            _apply_rule(coupling, node, is_training[node.meta["path"]])
    for node in (node for traced in trace.paths for node in traced.outputs if node in coupling.values):
        coupling.values[node].is_output = True
    coupling.inputs = [coupling.values[node] for node in trace.paths[0].inputs]
    coupling.outputs = [coupling.values[node] for node in trace.outputs]
    for value in coupling.outputs:
        for axis in () if open_outputs else value.axes:
            hold(axis, MODEL_OUTPUT)
    coupling.spectral = {name for name, *_ in spectral_weights(trace.modules)}
    coupling.declared = declared_sizes(trace.modules, coupling)
    return coupling


def _after_the_last_layer(trace: Trace) -> set[fx.Node]:
    """What a path that nobody asked for does with its logits, a softmax say, can't forbid new classes."""
    ends: set[fx.Node] = set()
    sized = {part.node for guard in trace.guards for side in guard[1:3] for part in _axes_in(side)}
    for node in reversed(trace.graph.nodes):
        is_found = node.op == "call_function" and trace.paths[node.meta["path"]].path.kind in _FOUND
        has_weights = any(source.op == "get_attr" for source in node.all_input_nodes)
        if (
            is_found
            and not has_weights
            and node not in sized
            and all(u in ends or u.op == "output" for u in node.users)
        ):
            ends.add(node)
        else:
            sized.update(
                part.node for number in node.meta.get("numbers", ()) for part in _axes_in(number.origin)
            )
    return ends


def _axes_in(origin: Origin) -> list[AxisOf]:
    if isinstance(origin, Arithmetic):
        return _axes_in(origin.left) + _axes_in(origin.right)
    return [origin] if isinstance(origin, AxisOf) else []


def _keep(coupling: Coupling, node: fx.Node, value: Value) -> Value:
    value.node = node
    coupling.values[node] = value
    return value


def _add_input(coupling: Coupling, node: fx.Node, why: Hold, is_open: bool) -> None:
    shape = node.meta["shape"]
    is_open = is_open and node.meta["dtype"].is_floating_point
    axes = [
        Dim(size, None if is_open and (axis or len(shape) == 1) else why) for axis, size in enumerate(shape)
    ]
    _keep(coupling, node, coupling.new_value(axes, None, static=False))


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


def _apply_rule(coupling: Coupling, node: fx.Node, is_training: bool) -> None:
    call = Call(coupling, node)
    rule = RULES.get(node.target) or (None if isinstance(node.target, type) else RULES.get(call.name))
    try:
        if rule is None:
            raise Unsupported
        outcome = rule(call)
        values = [outcome] if isinstance(outcome, Value) else list(outcome)
        for value, result in zip(values, call.results, strict=True):
            if tuple(map(size_of, value.axes)) != result.meta["shape"]:
                raise Unsupported
    except (Unsupported, AttributeError, IndexError, KeyError, TypeError, ValueError):
        # Torch functions have many overloads. One that a rule misreads is treated as unknown.
        form = "has no rule" if rule is None else "has no rule for this form of the call"
        values = call.hold_everything(call.because(Cause.NO_RULE, form))
    call.pin_unclaimed()
    if call.name in NOISES and not is_training:
        for axis in (axis for value in values for axis in value.axes):
            hold(axis, call.because(Cause.NO_FILL, "draws random numbers, which more channels would shift"))
    for result, value in zip(call.results, values, strict=True):
        _keep(coupling, result, value)
    # A tensor that is filled from the input through a view of it is no constant any more.
    if "writes_into" in node.meta and not (base := coupling.values[node.meta["writes_into"]]).leaf:
        base.static &= values[0].static
