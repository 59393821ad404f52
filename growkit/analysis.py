"""The coupled channels of a model, for people and programs to look at."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import torch
from torch import fx, nn

from growkit.couple.coupler import whole_module_types
from growkit.errors import RequestError
from growkit.limits import without_collector
from growkit.plan.planner import Planner
from growkit.plan.request import Request
from growkit.trace.attributes import walk
from growkit.trace.borrow import borrowed, named_tensors, tensors_in, unwrap
from growkit.trace.example import Example, is_from
from growkit.trace.recorder import Trace, trace_model
from growkit.verify import promote


@dataclass(frozen=True)
class Group:
    """Channels that have to grow together, named after the first layer that writes them."""

    name: str
    width: int
    # Growth is rounded up to a multiple of this; 0 if the group is held.
    step: int
    # Why the group keeps its size, or None if it can grow.
    held: str | None
    # The kind of that reason: interface, structure, block_size, no_fill, unused, constant,
    # fixed_size or no_rule.
    cause: str | None
    writers: tuple[str, ...]
    # The (parameter or buffer name, axis) pairs that the group runs through.
    members: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        state = f"held: {self.held}" if self.held else f"step {self.step}"
        return f"{self.name}: {self.width} channels in {len(self.members)} tensor axes, {state}"


@dataclass(frozen=True)
class ChannelGraph:
    """The result of `analyze`."""

    groups: list[Group]
    fx: fx.Graph
    # Parameters that the forward pass never touched; they keep their size.
    unused: list[str]

    @cached_property
    def graph(self) -> "nx.Graph[Any]":
        """A connected component a group: its name, joined to a (tensor, axis, group) node per member."""
        graph: nx.Graph[Any] = nx.Graph()
        for group in self.groups:
            graph.add_node(group.name, width=group.width, step=group.step, held=group.held)
            graph.add_edges_from((group.name, (*member, group.name)) for member in group.members)
        return graph

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


def core_of(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise RequestError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    core = unwrap(model)
    for name, tensor in tensors_in(walk(core), "_parameters").items():
        if isinstance(tensor, nn.UninitializedParameter) or tensor.is_meta:
            raise RequestError(f"{name} has no values yet; load the weights or run a lazy model once")
        if (type(tensor) is not nn.Parameter and type(tensor.data) is not torch.Tensor) or not (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            raise RequestError(f"{name} is quantised or sharded; grow the plain floating-point model")
    return core


def has_config(model: nn.Module) -> bool:
    """Whether stock transformers could rebuild this model from its config."""
    return is_from(model, "transformers") and hasattr(model, "save_pretrained")


def unused_parameters(trace: Trace) -> list[str]:
    used = {node.target for node in trace.graph.find_nodes(op="get_attr")}
    return [name for name in trace.parameters if name not in used]


@without_collector()
def analyze(model: nn.Module, example_inputs: Any) -> ChannelGraph:
    """Trace one forward pass and find which channels grow together, and which can't grow.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of keyword arguments. The
    model is left as it was. `expand` may hold further groups, if they fail its verification.
    """
    core, example = core_of(model), Example.of(example_inputs)
    # As in `expand`, a model with 16-bit parts is traced in float32.
    is_low = any(tensor.itemsize == 2 for tensor in (*named_tensors(core).values(), *example.tensors()))
    with borrowed(core) if is_low else nullcontext():
        trace = trace_model(core, promote(core, example) if is_low else example, whole_module_types())
        planner = Planner(core, trace, Request(channels=1), by_config=False)
    planner.settle(may_copy=False)
    groups = [
        Group(
            group.name,
            group.width,
            planner.step_of(group),
            group.dim.hold and group.dim.hold.reason,
            group.dim.hold and group.dim.hold.cause.name.lower(),
            tuple(group.writers),
            tuple((leaf.name, axis) for leaf, axis in group.members),
        )
        for group in planner.groups
    ]
    return ChannelGraph(groups, trace.graph, unused_parameters(trace))
