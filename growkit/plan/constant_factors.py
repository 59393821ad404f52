"""Undo a change in the constants that a model derives from its widths, such as attention's 1/√d."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from growkit.couple.values import Coupling, Leaf, Value
from growkit.plan.rescale import Gain
from growkit.plan.stream_scale import compensating_scales
from growkit.trace.graph import Trace
from growkit.trace.sizes import plain

Tensors = Mapping[str, torch.Tensor]


def _number(item: Any, tensors: Tensors) -> float | None:
    """The value of an argument that is a number, or a single-valued buffer."""
    while isinstance(item, fx.Node) and item.meta.get("operation") in ("to", "type", "type_as", "float"):
        item = item.args[0]
    if isinstance(item, fx.Node) and item.meta.get("operation") == "tensor":
        item = item.args[0]
    if isinstance(item, fx.Node):
        tensor = tensors.get(str(item.target)) if item.op == "get_attr" else None
        return float(tensor) if tensor is not None and tensor.numel() == 1 else None
    return plain(item) if isinstance(item, int | float) else None


def _factor(node: fx.Node, tensors: Tensors) -> float | None:
    """The constant that a call multiplies by. For attention, that is the scale of its scores."""
    operation, args = node.meta.get("operation"), list[Any](node.args)
    if operation == "scaled_dot_product_attention":
        return _number(node.kwargs.get("scale"), tensors) or args[0].meta["shape"][-1] ** -0.5
    if operation == "multi_head_attention_forward":
        return float((plain(args[3]) / plain(args[4])) ** -0.5)
    if operation in ("mul", "multiply") and len(args) == 2:
        return _number(args[0], tensors) or _number(args[1], tensors)
    if operation in ("div", "divide", "true_divide") and len(args) == 2:
        return 1 / divisor if (divisor := _number(args[1], tensors)) else None
    return None


def _factors(trace: Trace, tensors: Tensors) -> Iterator[tuple[Any, fx.Node, float]]:
    """Each constant factor, under a key that names the same call in a wider model's trace."""
    seen: Counter[Any] = Counter()
    for node in trace.graph.nodes:
        if factor := _factor(node, tensors):
            place = trace.paths[node.meta["path"]].path.label, node.meta["module"], node.meta["operation"]
            seen[place] += 1
            yield (place, seen[place]), node, factor


def compensating_gains(
    coupling: Coupling, old: tuple[Trace, Tensors], new: tuple[Trace, Tensors], protected: Collection[str]
) -> dict[Leaf, Gain] | None:
    """Find factors on the parameters that undo how the constants differ between two traces, if any do."""
    after = {key: factor for key, _, factor in _factors(*new)}
    scores = {score for score, _ in coupling.scores}
    ratios: dict[Value, float] = {}
    for key, node, factor in _factors(*old):
        if not math.isclose(ratio := after.get(key, factor) / factor, 1, rel_tol=1e-7):
            value = coupling.kernel_scores.get(node) or _scores_after(coupling.values[node], scores)
            ratios[value] = ratios.get(value, 1.0) * ratio
    return compensating_scales(coupling.mixes, ratios, protected) if ratios else None


def _scores_after(value: Value, scores: Collection[Value]) -> Value:
    """A factor on the queries is one on the scores. Any other stays where it is."""
    following = value
    while len(following.users) == 1:
        (following,) = following.users
        if following in scores:
            return following
        if not following.flow or following.flow.gates or len(following.flow.operands()) > 1:
            break
    return value
