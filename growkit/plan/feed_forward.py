"""Find the feed-forward branches of a model in its graph.

Such a branch is one or two linear layers on the same input, operations that treat each token by itself, and
a last linear layer. Nothing else reads what lies between them.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, Field
from torch import fx, nn

from growkit.integrations.transformers_mixtures import is_transposed_linear
from growkit.plan.patterns import matching
from growkit.torch_private import Convolution, children_of, forward_hooks_of, parameters_of, pre_hooks_of
from growkit.trace.attributes import join
from growkit.trace.graph import ModuleCall, Trace

# A function with a backward pass of its own. Verification shows whether it treats each token by itself.
_CUSTOM = "custom"
_ACTIVATIONS = {_CUSTOM} | frozenset(
    """
    gelu silu mish tanh hardswish hardtanh leaky_relu elu selu celu softsign sin erf expm1 relu relu6 abs
    sigmoid hardsigmoid softplus log_sigmoid exp clamp clip clamp_min clamp_max pow square prelu glu
    """.split()  # noqa: SIM905
)
_TOKENWISE = _ACTIVATIONS | frozenset(
    """
    add sub rsub mul div neg where gt lt ge le minimum maximum chunk split getitem clone contiguous to float
    type_as dropout layer_norm rms_norm
    """.split()  # noqa: SIM905
)
_PRODUCTS = ("linear", "matmul", "addmm", "bmm", "einsum", "conv", "scaled_dot_product_attention")
# How many operations may lie between the residual stream and a branch, at either end.
_REACH = 40

Size = Annotated[int, Field(ge=1, strict=True)]


class Projection(BaseModel, frozen=True):
    """A linear layer, or a convolution that is one for each position."""

    path: str
    # Of its weight.
    shape: Annotated[tuple[Size, ...], Field(min_length=2, max_length=5)]
    has_bias: bool
    # The weight has the input channels first.
    is_transposed: bool = False

    @classmethod
    def at(cls, model: nn.Module, path: str) -> Self:
        layer: Any = model.get_submodule(path)
        has_bias, is_transposed = layer.bias is not None, is_transposed_linear(layer)
        return cls(path=path, shape=tuple(layer.weight.shape), has_bias=has_bias, is_transposed=is_transposed)

    @property
    def outputs(self) -> int:
        return self.shape[self.is_transposed]

    @property
    def inputs(self) -> int:
        return self.shape[not self.is_transposed]


class Branch(BaseModel, frozen=True):
    # The layers that read the branch's input, in the order in which they run.
    first: Annotated[tuple[Projection, ...], Field(min_length=1)]
    last: Projection

    @classmethod
    def at(cls, model: nn.Module, paths: Sequence[str]) -> Self:
        *first, last = (Projection.at(model, path) for path in paths)
        return cls(first=tuple(first), last=last)

    @property
    def layers(self) -> tuple[Projection, ...]:
        return (*self.first, self.last)

    @property
    def paths(self) -> list[str]:
        return [layer.path for layer in self.layers]

    @property
    def width(self) -> int:
        return self.last.inputs


def find_branches(trace: Trace, only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Branch]:
    """Find the branches that `only` and `skip` choose, in the order in which they run.

    If some of them add to a residual stream, the others, such as heads, are left out.
    """
    model, layers = trace.modules[0][1], _projections(trace)
    made_by = {call.outputs[0]: (path, call) for path in layers for call in trace.calls[path]}
    order = {node: index for index, node in enumerate(trace.graph.nodes)}
    found: dict[tuple[str, ...], bool] = {}
    for last in sorted(layers, key=lambda path: order[trace.calls[path][0].outputs[0]]):
        firsts = {_first_layers(last, call, made_by, order) for call in trace.calls[last]}
        if len(firsts) == 1 and (first := firsts.pop()):
            start, end = trace.calls[first[0]][0].inputs[0], trace.calls[last][0].outputs[0]
            if all(len(trace.calls[path]) == len(trace.calls[last]) for path in first):
                found[*first, last] = _is_residual(start, end)
    names = [path for path, _ in trace.modules]
    wanted, unwanted = matching(only, names), matching(skip, names)
    named = [paths for paths in found if not only or wanted.intersection(paths)]
    taken: set[str] = set()
    branches = []
    for paths in [paths for paths in named if found[paths]] or named:
        if taken.isdisjoint(paths) and unwanted.isdisjoint(paths):
            taken.update(paths)
            branches.append(Branch.at(model, paths))
    return branches


def _projections(trace: Trace) -> list[str]:
    """The linear layers that the model only calls, and whose weights it has nowhere else."""
    owners = Counter(id(p) for _, p in trace.modules[0][1].named_parameters(remove_duplicate=False))
    found = []
    for path, layer in trace.modules:
        if _is_plain_projection(layer) and (calls := trace.calls.get(path)):
            own = {join(path, name): p for name, p in parameters_of(layer).items() if p is not None}
            users = [
                user for name in own if name in trace.state_nodes for user in trace.state_nodes[name].users
            ]
            is_private = all(owners[id(p)] == 1 for p in own.values()) and all(
                user.meta.get("module") == path for user in users
            )
            if is_private and all(len(call.inputs) == len(call.outputs) == 1 for call in calls):
                found.append(path)
    return found


def _is_plain_projection(layer: nn.Module) -> bool:
    if isinstance(layer, Convolution):
        is_linear = {*layer.kernel_size, *layer.stride, layer.groups} == {1} and not layer.transposed
        is_linear &= isinstance(layer.padding, str) or not any(layer.padding)
    else:
        is_linear = isinstance(layer, nn.Linear) or is_transposed_linear(layer)
    # Whatever else is attached to it would be lost.
    is_extended = (
        children_of(layer) or forward_hooks_of(layer) or pre_hooks_of(layer) or "forward" in vars(layer)
    )
    return is_linear and not is_extended and {"weight", "bias"} >= layer.state_dict().keys() >= {"weight"}


def _operation(node: fx.Node) -> str:
    """One of the several results of an operation counts as indexing."""
    if isinstance(node.target, type) and issubclass(node.target, torch.autograd.Function):
        return _CUSTOM
    return str(node.meta.get("operation", "getitem" if node.op == "call_function" else ""))


def _is_constant(node: fx.Node) -> bool:
    return node.op != "placeholder" and all(
        len(source.meta.get("shape", ())) < 2 and _is_constant(source) for source in node.all_input_nodes
    )


def _first_layers(
    last: str, call: ModuleCall, made_by: dict[fx.Node, tuple[str, ModuleCall]], order: dict[fx.Node, int]
) -> tuple[str, ...]:
    """The layers whose outputs lead to this call of `last` as in a feed-forward branch, if there are such."""
    waiting, inside = [call.inputs[0]], set[fx.Node]()
    while waiting:
        if (node := waiting.pop()) not in inside and not _is_constant(node):
            if node not in made_by and _operation(node) not in _TOKENWISE:
                return ()
            inside.add(node)
            waiting += node.all_input_nodes if node not in made_by else ()
    starts = sorted(inside & made_by.keys(), key=order.__getitem__)
    users = {user for node in inside for user in node.users} - inside
    if (
        len({made_by[node][1].inputs[0] for node in starts}) != 1
        or last in (paths := tuple(made_by[node][0] for node in starts))
        or any(user.meta.get("module") != last for user in users)
        or _ACTIVATIONS.isdisjoint(map(_operation, inside))
    ):
        return ()
    return paths


def _is_product(node: fx.Node) -> bool:
    return _operation(node).startswith(_PRODUCTS)


def _nearby(start: fx.Node, is_forward: bool) -> Iterator[fx.Node]:
    """The nodes before one, or those after it that its values reach without another layer or activation."""
    waiting, seen = deque([start]), {start}
    while waiting and len(seen) < _REACH:
        yield (node := waiting.popleft())
        for other in node.users if is_forward else node.all_input_nodes:
            is_barred = is_forward and (_is_product(other) or _operation(other) in _ACTIVATIONS)
            if other not in seen and not is_barred and not _is_constant(other):
                seen.add(other)
                waiting.append(other)


def _is_residual(start: fx.Node, end: fx.Node) -> bool:
    """Whether `end` is added to something that `start` was computed from."""
    before = set(_nearby(start, is_forward=False))
    return start.meta["shape"] == end.meta["shape"] and any(
        _operation(node) in ("add", "addcmul") and before.intersection(node.all_input_nodes)
        for node in _nearby(end, is_forward=True)
    )
