"""The record of what a growth changes. It is the same for every kind of growth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from growkit.plan.derived import Derived
from growkit.plan.resizing import Resizing
from growkit.torch_private import children_of


@dataclass(frozen=True, kw_only=True)
class Change(Resizing):
    """The optimizer, `carry`, `new_entries`, storage and the report read this, and know no kind by name.

    A path names a module or a single tensor. Unless a comment says otherwise, it is from after the change.
    """

    # The old path and the new one of each thing that moves.
    moved: dict[str, str] = field(default_factory=dict)
    # Each new thing, with the old path of what it starts as a copy of, or None.
    added: dict[str, str | None] = field(default_factory=dict)
    # Layers that get a new last child, and a forward hook that calls it.
    hooked: tuple[str, ...] = ()
    # Tensors that get new values and keep their shape.
    overwritten: tuple[str, ...] = ()
    # Tensors that are put together from pieces of old ones. They take the place of those.
    derived: dict[str, Derived] = field(default_factory=dict)

    @property
    def rounds(self) -> bool:
        return super().rounds or any(piece.rounds for each in self.derived.values() for piece in each.pieces)

    @property
    def layers(self) -> list[str]:
        """What the report lists as new, or as extended."""
        return [*self.added, *self.hooked]

    def renamed(self, name: str) -> str:
        """The name after the change of what was called `name` before."""
        return _translated(name, self.moved) or name

    def successors(self, name: str) -> list[str]:
        """The new name of what was called `name`, and the names of its copies."""
        inside = ((new, old) for new, old in self.added.items() if old and f"{name}.".startswith(f"{old}."))
        return [self.renamed(name), *(new + name.removeprefix(old) for new, old in inside)]

    def origin(self, name: str) -> str:
        """The name before the change of what is now called `name`, or of what that is a copy of."""
        return (
            _translated(name, self.added) or _translated(name, {b: a for a, b in self.moved.items()}) or name
        )

    def derived_from(self, name: str) -> dict[str, Derived]:
        """The derived tensors that have pieces of an old one."""
        return {new: self.derived[new] for new in self._uses.get(name, ())}

    @cached_property
    def _uses(self) -> dict[str, list[str]]:
        uses: dict[str, list[str]] = {}
        for new, derived in self.derived.items():
            for source in derived.sources:
                uses.setdefault(source, []).append(new)
        return uses

    def source_of(self, name: str) -> str:
        """The tensor that a new one is a copy of, or else the name itself."""
        return self.renamed(old) if (old := _translated(name, self.added)) else name

    def added_parameters(self, model: nn.Module) -> list[str]:
        """The wholly new parameters of a model whose latest change this is."""
        children = [f"{path}.{list(children_of(model.get_submodule(path)))[-1]}" for path in self.hooked]
        paths = tuple(f"{path}." for path in (*self.added, *children))
        return [name for name, _ in model.named_parameters() if f"{name}.".startswith(paths)]


def renamed_by(changes: Sequence[Change], name: str) -> str:
    """The name after all of the changes."""
    for change in changes:
        name = change.renamed(name)
    return name


def origin_by(changes: Sequence[Change], name: str) -> str:
    """The name before all of the changes of what is now called `name`, or of what that is a copy of."""
    for change in reversed(changes):
        name = change.origin(name)
    return name


def _translated(name: str, paths: Mapping[str, str | None]) -> str | None:
    """Replace the longest beginning of a dotted name that is a key of `paths`. None if there is none."""
    path = name
    while path and path not in paths:
        path = path.rpartition(".")[0]
    return other + name.removeprefix(path) if (other := paths.get(path)) else None
