"""The coupled channels of a model, for people and programs to look at."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
from torch import fx


@dataclass(frozen=True)
class Group:
    """Channels that have to grow together, named after the first layer that writes them."""

    name: str
    width: int
    # The least number of channels by which the group can grow; 0 if it is held.
    granularity: int
    # Why the group keeps its size, or None if it can grow.
    held: str | None
    # The kind of that reason: interface, structure, block_size, no_fill, unused, constant,
    # fixed_size or no_rule.
    cause: str | None
    writers: tuple[str, ...]
    # The (parameter or buffer name, axis) pairs that the group runs through.
    members: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        state = f"held: {self.held}" if self.held else f"granularity {self.granularity}"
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
            graph.add_node(group.name, width=group.width, granularity=group.granularity, held=group.held)
            graph.add_edges_from((group.name, (*member, group.name)) for member in group.members)
        return graph

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))
