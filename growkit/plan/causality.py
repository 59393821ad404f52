"""Find what a new layer must not mix: positions in a causal model, and channels behind a mask."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from growkit.trace.sizes import plain

_CONVOLUTIONS = frozenset(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_LAYERS = _CONVOLUTIONS | {"linear", "addmm", "matmul", "einsum"}
# How many operations may lie between a convolution and the padding or cropping that belongs to it.
_REACH = 8


def _operation(node: fx.Node) -> str:
    return node.meta.get("operation", "")


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _for_each_axis(value: Any, rank: int) -> list[Any]:
    items = list(value) if isinstance(value, tuple | list) else [value]
    return [plain(item) for item in items] * (rank // len(items))


def _neighbours(node: fx.Node, before: bool) -> Iterator[fx.Node]:
    """The operations on the way to the layers before `node`, or to those after it."""
    front = node.all_input_nodes[:1] if before else list(node.users)
    for _ in range(_REACH):
        front = [near for near in dict.fromkeys(front) if _operation(near) not in _LAYERS]
        yield from front
        front = [far for near in front for far in (near.all_input_nodes if before else near.users)]


def _lopsided_axes(node: fx.Node) -> set[int]:
    """The axes, counted from the end, that this operation lengthens, crops or shifts at one end."""
    name, shape = _operation(node), node.meta.get("shape", ())
    if name in ("pad", "constant_pad_nd"):
        amounts = [plain(amount) if isinstance(amount, int) else -1 for amount in _argument(node, 1, "pad")]
        pairs = zip(amounts[::2], amounts[1::2], strict=True)
        # TensorFlow's "same" padding puts an odd entry at the end.
        return {-1 - i for i, (start, end) in enumerate(pairs) if start < 0 or end - start not in (0, 1)}
    if name == "roll":
        return set(range(-len(shape), 0))
    if name not in ("cat", "concat", "concatenate", "getitem", "narrow"):
        return set()
    source = node.all_input_nodes[0].meta.get("shape", ())
    return {a for a in range(-len(shape), 0) if len(source) == len(shape) and source[a] != shape[a]}


def masks_of(node: fx.Node, buffers: Mapping[str, torch.Tensor]) -> list[torch.Tensor | None]:
    """The constants that are laid over a dense operation's weight; None for one that is no buffer."""
    weight = _argument(node, 2, "mat2") if _operation(node) == "addmm" else _argument(node, 1, "weight")
    if not isinstance(weight, fx.Node):
        return []
    # `weight.data *= mask` leaves the mask after the weight in the graph, not before it.
    steps = [weight, *weight.all_input_nodes, *(u for near in weight.users for u in (near, *near.users))]
    masks: list[torch.Tensor | None] = []
    for step in steps:
        is_on_weight = step.meta.get("shape") == weight.meta.get("shape")
        if is_on_weight and _operation(step) in ("tril", "triu", "setitem"):
            masks.append(None)
        elif is_on_weight and _operation(step) in ("mul", "masked_fill", "where"):
            masks += [
                buffers.get(str(part.target))
                for part in step.all_input_nodes
                if part.target in buffers or part.meta.get("unknown") or part.meta.get("dtype") == torch.bool
            ]
    return masks


def orders_channels(node: fx.Node, buffers: Mapping[str, torch.Tensor]) -> bool:
    """Whether a mask lets each output channel see other inputs, as in MADE."""
    return any(
        _operation(node) not in _CONVOLUTIONS if mask is None else mask.ndim > 1 and (mask != mask[:1]).any()
        for mask in masks_of(node, buffers)
    )


def _one_sided_axes(node: fx.Node, buffers: Mapping[str, torch.Tensor]) -> set[int]:
    kernel = _argument(node, 1, "weight").meta["shape"][2:]
    rank, transposed = len(kernel), "transpose" in _operation(node)
    axes = {axis for axis in range(-rank, 0) if kernel[axis] > 1}
    if masks_of(node, buffers):
        return axes
    padding = _for_each_axis(_argument(node, 4, "padding", 0), rank)
    dilation = _for_each_axis(_argument(node, 7 if transposed else 5, "dilation", 1), rank)
    found = set()
    for near in (*_neighbours(node, before=True), *_neighbours(node, before=False)):
        lopsided = _lopsided_axes(near)
        found |= axes if _operation(near) == "pad" and lopsided - axes else lopsided
    for axis in axes:
        amount = 0 if padding[axis] == "valid" else padding[axis]
        spare = 0 if amount == "same" else 2 * amount - dilation[axis] * (kernel[axis] - 1)
        # Along a sequence, an unpadded window may be aligned with its last entry.
        if spare > 0 or (spare < 0 and rank == 1):
            found.add(axis)
    return found & axes


def causal_axes(graph: fx.Graph, buffers: Mapping[str, torch.Tensor]) -> dict[int, set[int]]:
    """For each rank of convolution, the kernel axes along which one of them may look only one way.

    In doubt an axis counts as causal, since that only makes a new layer narrower.
    """
    found: dict[int, set[int]] = {}
    for node in graph.nodes:
        if _operation(node) in _CONVOLUTIONS:
            rank = int(_operation(node)[-2])
            found.setdefault(rank, set()).update(axis % rank for axis in _one_sided_axes(node, buffers))
    return found
