"""What is still unknown when the search for paths has ended."""

from collections.abc import Iterator

import torch
from torch import fx, nn

from growkit.integrations.libraries import is_users
from growkit.torch_private import Convolution, is_persistent, parameters_of
from growkit.trace.code import words_of
from growkit.trace.graph import Trace, TracedPath, Unreached
from growkit.trace.paths import PathKind
from growkit.trace.tensors import named_tensors


def unreached_layers(trace: Trace) -> Iterator[Unreached]:
    """Yield the layers that no path ran, or only a guessed call, with the widths that they may touch."""
    modules = dict(trace.modules)
    for traced in trace.paths:
        if traced.reached and traced.path.kind in (PathKind.METHOD, PathKind.INNER, PathKind.LAYER):
            yield _reached_by_a_guess(trace, traced, modules)
    for name, tensor in named_tensors(modules[""]).items():
        owner, _, key = name.rpartition(".")
        if name not in trace.state_nodes and _is_weight(modules[owner], key, tensor):
            layer = name if owner in trace.calls else owner
            is_dense = key == "weight" and tensor.ndim > 1
            yield Unreached(
                layer, *_widths(modules[owner], key, tensor), is_dense, _may_split(layer, modules)
            )


def _reached_by_a_guess(trace: Trace, traced: TracedPath, modules: dict[str, nn.Module]) -> Unreached:
    """Describe a layer that ran on a guessed input, whose real source and destination are unknown."""
    path, inputs, outputs, reached = traced
    sizes = {size for name in reached for size in trace.state_nodes[name].meta["shape"][:2]}

    def widths(nodes: list[fx.Node]) -> list[int]:
        shapes = [node.meta["shape"] for node in nodes if node.meta["dtype"].is_floating_point]
        return [size for shape in shapes for size in shape[1:] if size in sizes]

    guessed = [node for node in inputs if _is_read_first_by(node, reached)]
    if path.kind is not PathKind.LAYER:
        return Unreached(reached[0].rpartition(".")[0], widths(guessed), [], may_combine=False)
    layer = path.example.method
    return Unreached(
        layer,
        widths(guessed),
        widths(outputs if guessed else []),
        True,
        _may_split(layer, modules),
    )


def _is_read_first_by(node: fx.Node, reached: list[str]) -> bool:
    """Whether some way from this input meets one of these weights before any other."""
    waiting, seen = list(node.users), set()
    while waiting:
        if (user := waiting.pop()) not in seen:
            seen.add(user)
            weights = [source.target for source in user.all_input_nodes if source.op == "get_attr"]
            if any(name in reached for name in weights):
                return True
            waiting += [] if weights else user.users
    return False


def _is_weight(module: nn.Module, key: str, tensor: torch.Tensor) -> bool:
    """Whether a tensor is a parameter, or a stored buffer of the user's own, such as a queue."""
    is_stored = tensor.is_floating_point() and is_users(type(module)) and is_persistent(module, key)
    return key in parameters_of(module) or is_stored


def _widths(module: nn.Module, key: str, tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    if isinstance(module, Convolution):
        return [module.in_channels] * (key == "weight"), [module.out_channels]
    if isinstance(module, nn.Linear | nn.Embedding):
        is_linear = isinstance(module, nn.Linear)
        return list(tensor.shape[1:]) * is_linear, [tensor.shape[not is_linear]]
    return list(tensor.shape), []


def _may_split(layer: str, modules: dict[str, nn.Module]) -> bool:
    above = (module for path, module in modules.items() if not path or layer.startswith(f"{path}."))
    return any(words_of(module) & {"chunk", "split", "unbind", "glu", "tensor_split"} for module in above)
