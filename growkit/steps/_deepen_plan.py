"""The stored form of a deepening, and how it is put into effect."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, zip_longest
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import BaseModel, Field, model_validator
from torch import nn

from growkit.apply.chain import BlockChain
from growkit.apply.copying import PartCopier
from growkit.errors import some
from growkit.integrations.timm_features import follow_blocks
from growkit.limits import MAX_LAYERS
from growkit.plan.block_lists import CONTAINERS, numbered
from growkit.plan.change import Change
from growkit.plan.resizing import AxisGrowth, Fill, Run, TensorGrowth
from growkit.settings.depths import follow_new_blocks, renumber
from growkit.settings.lists import without_copies
from growkit.steps._plan import Attributes, Count, Plan
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.tensors import is_lazy, named_tensors, swap_tensors


class Insertion(BaseModel, frozen=True):
    """The new blocks of one list."""

    path: str
    # The names of its members before.
    names: tuple[str, ...]
    # For each place in the new list, the old place of the block that is there or is copied there.
    order: tuple[Count, ...]
    # Attributes that have an entry for each block.
    entries: tuple[str, ...] = ()
    # The list runs from its end, so copies lie in front of their sources.
    is_backward: bool = False
    # `path` is a single block. A `BlockChain` of it and its copies takes its place.
    is_chain: bool = False

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        old = [position for position, is_new in zip(self.order, self.are_new(), strict=True) if not is_new]
        if old != list(range(len(self.names))) or not 0 < len(self.names) < len(self.order):
            raise ValueError(f"the new blocks of {self.path} make no sense")
        return self

    def are_new(self) -> list[bool]:
        """For each place, whether a copy is there. Of the places of one block, it runs first itself."""
        places = list(enumerate(self.order))
        originals = {old: place for place, old in (places if self.is_backward else reversed(places))}
        return [originals[old] != place for place, old in places]

    def placed(self) -> Iterator[tuple[str, str, bool]]:
        """Yield each member's new name, its source's old name, and whether it is a copy."""
        stem, first = numbered(self.names[0])
        is_numbered = first is not None and all(
            numbered(name) == (stem, first + index) for index, name in enumerate(self.names)
        )
        taken = set(self.names)
        for place, (old, is_new) in enumerate(zip(self.order, self.are_new(), strict=True)):
            name = f"{stem}{(first or 0) + place}" if is_numbered else self.names[old]
            while not is_numbered and is_new and name in taken:
                name += "_copy"
            taken.add(name)
            yield name, self.names[old], is_new

    def runs(self, width: int) -> tuple[Run, ...]:
        """How an axis with `width` entries for each block grows: new blocks get copies of earlier entries."""
        lengths = [width * len(list(group)) for _, group in groupby(self.are_new())]
        pairs = zip_longest(lengths[::2], lengths[1::2], fillvalue=0)
        return tuple(Run(kept, added, min(kept, added), Fill.COPY) for kept, added in pairs)

    def paths(self) -> list[tuple[str, str, bool]]:
        """`placed`, with whole paths for names."""
        return [
            (join(self.path, name), self.path if self.is_chain else join(self.path, old), is_new)
            for name, old, is_new in self.placed()
        ]


class Table(NamedTuple):
    """An axis of a tensor that has `width` entries for each block of a list."""

    # The list's place among the plan's insertions.
    insertion: Count
    axis: Count
    width: Count


class DeepenPlan(Plan):
    kind = "blocks"

    insertions: tuple[Insertion, ...]
    # The tensors that are filled with a number and the scales that are set to one, by their new names.
    constants: dict[str, float]
    attributes: Attributes
    tables: dict[str, Table] = Field(default_factory=dict)
    # Tensors of new blocks that take their values from another block than the source, with the old names.
    borrowed: dict[str, str] = Field(default_factory=dict)
    notes: Annotated[tuple[str, ...], Field(exclude=True)] = ()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(len(each.order) - len(each.names) for each in self.insertions) > MAX_LAYERS:
            raise ValueError(f"more than {MAX_LAYERS:,} blocks are added")
        if any(table.insertion >= len(self.insertions) for table in self.tables.values()):
            raise ValueError("a table belongs to a list that is not there")
        return self

    def constants_by_block(self) -> dict[str, list[str]]:
        """For each new block, the names inside it that get a constant."""
        found: dict[str, list[str]] = {path: [] for path in self.change.added}
        for name in self.constants:
            for path in found.keys() & attributes.ancestors(name):
                found[path].append(name.removeprefix(f"{path}."))
        return found

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        super().install(model, tensors)
        made = self.make_blocks(model)
        for insertion in self.insertions:
            _insert(model, insertion, made)
            if not insertion.is_chain and isinstance(model.get_submodule(insertion.path), CONTAINERS):
                follow_new_blocks(model, insertion.path, insertion.order, insertion.entries)
            follow_blocks(model, insertion.paths())
        current = named_tensors(model)
        swap_tensors(model, {n: _filled(current[n], v) for n, v in self.constants.items() if n in current})
        for name in self.constants.keys() - current.keys():
            if type(attributes.read(model, name)) is not float:
                raise ValueError(f"{name} is neither a tensor nor a scale")
            attributes.write(model, name, self.constants[name])

    def make_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        """Make the new blocks, by their paths, from a model that does not have them yet."""
        copier, filled, made = PartCopier(model), self.constants_by_block(), {}
        for insertion in self.insertions:
            for path, source in ((path, old) for path, old, is_new in insertion.paths() if is_new):
                block = model.get_submodule(source)
                # A tensor is known by its first name, which a copy in front of its source would take over.
                own = list(named_tensors(block)) if insertion.is_backward else filled[path]
                made[path] = copier.copy(block, own)
                _let_learn(made[path], filled[path], copier)
        for name, old in self.borrowed.items():
            (path,) = made.keys() & attributes.ancestors(name)
            values = values_of(model.get_parameter(old)).clone()
            swap_tensors(made[path], {name.removeprefix(f"{path}."): values})
        return made

    def revert_config(self, holder: nn.Module) -> None:
        super().revert_config(holder)
        for insertion in self.insertions:
            for path in (path for path in insertion.entries if path.startswith("config.")):
                attributes.write(holder, path, without_copies(attributes.read(holder, path), insertion.order))

    def record(self) -> Change:
        placed = [member for each in self.insertions for member in each.paths()]
        return Change(
            tensors={
                name: TensorGrowth((AxisGrowth(axis, self.insertions[number].runs(width)),))
                for name, (number, axis, width) in self.tables.items()
            },
            attributes=self.attributes,
            moved={old: path for path, old, is_new in placed if not is_new and old != path},
            added={path: old for path, old, is_new in placed if is_new},
            overwritten=(*self.constants, *self.borrowed),
        )

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(
            attributes={path: values for path, values in self.attributes.items() if path not in names},
            tables={name: table for name, table in self.tables.items() if name not in names},
        )

    def describe(self, layers: Sequence[str]) -> str:
        return f"Added {len(layers)} block(s): {some(list(layers), 8)}"


def _insert(model: nn.Module, insertion: Insertion, made: Mapping[str, nn.Module]) -> None:
    """Put the new blocks among the old ones, and give all their new names and indices."""
    owner = model.get_submodule(insertion.path)
    if insertion.is_chain:
        parent, _, key = insertion.path.rpartition(".")
        chain, training = BlockChain(owner), owner.training
        children_of(model.get_submodule(parent))[key] = owner = chain
        chain.training = training
    children, members = children_of(owner), set(insertion.names)
    others = {name: child for name, child in children.items() if name not in members}
    placed = {
        name: made[join(insertion.path, name)] if is_new else children[old]
        for name, old, is_new in insertion.placed()
    }
    are_same = tuple(name for name in children if name in members) == insertion.names
    if not are_same or others.keys() & placed.keys() or (others and isinstance(owner, CONTAINERS)):
        raise ValueError(f"{insertion.path} has other children than those that were deepened")
    for place, (block, old) in enumerate(zip(placed.values(), insertion.order, strict=True)):
        renumber(block, place - old)
    before = [children[name] for name in insertion.names]
    # Older code registers its blocks with `setattr`, and loops over a plain list of them.
    for key, value in vars(owner).items():
        if type(value) is list and list(map(id, value)) == list(map(id, before)):
            vars(owner)[key] = list(placed.values())
    start, rest = list(children).index(insertion.names[0]), list(others.items())
    children.clear()
    children.update([*rest[:start], *placed.items(), *rest[start:]])


def _let_learn(block: nn.Module, filled: Collection[str], copier: PartCopier) -> None:
    """A new block is there to learn, even if its source is frozen. Only vectors may be fixed by design."""
    own = {name: p for name, p in block.named_parameters() if not copier.is_models(p)}
    is_frozen = any(not p.requires_grad and (p.ndim > 1 or name in filled) for name, p in own.items())
    for parameter in own.values() if is_frozen and not is_lazy(block) else ():
        parameter.requires_grad_()


def _filled(like: torch.Tensor, value: float) -> torch.Tensor:
    make = partial(torch.full, tuple(like.shape), value, dtype=like.dtype, device=like.device)
    return (
        LazyTensor.of(like.shape, like.dtype, like.device, make) if isinstance(like, LazyTensor) else make()
    )
