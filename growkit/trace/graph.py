"""What tracing finds out: one torch.fx graph for all paths through a model."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from growkit.trace.paths import Path, PathKind, training_modules
from growkit.trace.sizes import Guard
from growkit.trace.towers import Towers


class ModuleCall(NamedTuple):
    """The tensors that one call of a module or method took and returned."""

    inputs: list[fx.Node]
    outputs: list[fx.Node]
    # The inputs that were passed by keyword.
    keywords: list[fx.Node]


class TracedPath(NamedTuple):
    """A path, with the graph's nodes for its inputs and outputs."""

    path: Path
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    # The parameters and buffers that no earlier path used.
    reached: list[str]


class Interface(NamedTuple):
    """Tensors that a user may well pass or receive, though no example says so."""

    nodes: list[fx.Node]
    what: str


class Unreached(NamedTuple):
    """A layer that may be reading or writing channels of these widths, in code that no path ran."""

    layer: str
    reads: list[int]
    writes: list[int]
    # It may also read several groups at once, or one at several positions.
    may_combine: bool = True
    # It may read a half or a third of one.
    may_split: bool = False


@dataclass
class Trace:
    """The graph of all traced paths through a model, and what else tracing learned of it."""

    modules: list[tuple[str, nn.Module]]
    parameters: list[str]
    graph: fx.Graph = field(default_factory=fx.Graph)
    guards: list[Guard] = field(default_factory=list)
    # A node's meta["path"] is its place in this list.
    paths: list[TracedPath] = field(default_factory=list)
    # Paths that are verified and not traced, since they make much the same calls as one that is.
    repeats: list[Path] = field(default_factory=list)
    # By module path; and for the model's own public methods, under names such as "forward_features()".
    calls: dict[str, list[ModuleCall]] = field(default_factory=dict)
    # The model's numeric attributes by path.
    numbers: dict[str, Any] = field(default_factory=dict)
    state_nodes: dict[str, fx.Node] = field(default_factory=dict)
    interfaces: list[Interface] = field(default_factory=list)
    unreached: list[Unreached] = field(default_factory=list)
    # Towers for images or sound that no path through the model ran.
    idle_towers: list[Towers] = field(default_factory=list)

    @property
    def main_paths(self) -> list[TracedPath]:
        """The first example's paths: in eval mode and perhaps in train mode."""
        first = self.paths[0].path.example
        return [
            p
            for p in self.paths
            if p.path.example is first and p.path.kind in (PathKind.GIVEN, PathKind.TRAINING)
        ]

    @property
    def outputs(self) -> list[fx.Node]:
        return [node for traced in self.main_paths for node in traced.outputs]

    @property
    def train_modules(self) -> tuple[str, ...]:
        return training_modules(self.modules) if self.main_paths[-1].path.training else ()

    @property
    def unused(self) -> list[str]:
        """The parameters that no path uses."""
        return [name for name in self.parameters if name not in self.state_nodes]
