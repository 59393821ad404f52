"""Choose the layers for lateral and in-depth growth."""

from collections.abc import Sequence

from torch import fx, nn

from growkit.couple.coupler import couple
from growkit.couple.layout import dims
from growkit.errors import NothingToGrowError
from growkit.plan.causality import orders_channels
from growkit.plan.patterns import matching
from growkit.torch_private import parameters_of
from growkit.trace.graph import Trace

DENSE_OPERATIONS = frozenset(
    {"linear", "addmm", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
)


def _dense_layers(model: nn.Module, trace: Trace) -> dict[str, list[fx.Node]]:
    """Modules that are called, and that apply a weight of their own in one dense operation."""
    layers: dict[str, list[fx.Node]] = {}
    for node in trace.graph.nodes:
        path = node.meta.get("module")
        if node.meta.get("operation") in DENSE_OPERATIONS and path:
            module = model.get_submodule(path)
            own = {name for name, _ in module.named_parameters(recurse=False)}
            is_added = path.rpartition(".")[2].startswith("lateral") and _was_added(model, path)
            if "weight" in own and own <= {"weight", "bias"} and not is_added:
                layers.setdefault(path, []).append(node)
    return layers


def _was_added(model: nn.Module, path: str) -> bool:
    return "weight" in parameters_of(model.get_submodule(path.rpartition(".")[0]))


def _shortcuts(trace: Trace) -> set[fx.Node]:
    """Dense operations that stand alone on a path around at least two others, into the same sum."""
    depth: dict[fx.Node, int] = {}
    latest: dict[fx.Node, fx.Node | None] = {}
    shortcuts = set()
    for node in trace.graph.nodes:
        sources = [source for source in node.all_input_nodes if source in depth]
        if not sources and node.op != "placeholder":
            continue
        is_dense = node.meta.get("operation") in DENSE_OPERATIONS
        depth[node] = max((depth[source] for source in sources), default=0) + is_dense
        latest[node] = node if is_dense else latest[sources[0]] if len(sources) == 1 else None
        if node.meta.get("operation") == "add" and len(sources) == 2:
            short, long = sorted(sources, key=depth.__getitem__)
            dense = latest[short]
            if dense is not None and depth[short] < depth[long] and not _feeds(dense, long, depth):
                shortcuts.add(dense)
    return shortcuts


def _feeds(source: fx.Node, target: fx.Node, depth: dict[fx.Node, int]) -> bool:
    waiting, seen = [target], set()
    while waiting:
        node = waiting.pop()
        if node not in seen and depth.get(node, -1) >= depth[source]:
            seen.add(node)
            waiting += node.all_input_nodes
    return source in seen


def _output_writers(trace: Trace) -> set[str]:
    """The modules that write an output's channels, or that no other layer separates from an output."""
    coupling = couple(trace)
    outputs = {dim for value in coupling.outputs for axis in value.axes for dim in dims(axis)}
    found = {port.value for port, _, _ in coupling.writers if outputs.intersection(dims(port.layout))}
    written = {port.value for port, _, _ in coupling.writers}
    waiting, seen = list(coupling.outputs), set()
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            is_layer = value.node and value.node.meta.get("operation") in DENSE_OPERATIONS
            if value in written or is_layer:
                found.add(value)
            elif value.flow:
                waiting += value.flow.operands()
    # A tied weight is named after its first owner, so it is the call that names the layer.
    return {value.node.meta["module"] for value in found if value.node}


def choose_layers(
    model: nn.Module, trace: Trace, only: Sequence[str], skip: Sequence[str], hidden_only: bool
) -> tuple[str, ...]:
    """Choose every dense layer but the shortcuts and, if `hidden_only`, those that must not be mixed."""
    layers, shortcuts = _dense_layers(model, trace), _shortcuts(trace)
    chosen = matching(only, layers) or {p for p, nodes in layers.items() if not shortcuts.intersection(nodes)}
    chosen -= matching(skip, layers)
    if hidden_only and not only:
        buffers = dict(model.named_buffers())
        chosen -= _output_writers(trace)
        chosen -= {path for path in chosen if any(orders_channels(node, buffers) for node in layers[path])}
    if not chosen:
        raise NothingToGrowError("no linear or convolutional layer is left to grow; change only= or skip=")
    return tuple(path for path in layers if path in chosen)
