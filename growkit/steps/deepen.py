"""Deepening: new blocks in a model's block lists, as copies of their neighbours."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, Field, model_validator
from torch import nn

from growkit.apply.copying import copy_part
from growkit.errors import NothingToGrowError, RequestError, VerificationError, some
from growkit.integrations.timm import follow_blocks
from growkit.integrations.transformers import cache_shortage
from growkit.limits import MAX_LAYERS, check_memory
from growkit.options import Flag, Texts, Whole
from growkit.plan.blocks import PLACES, Block, block_lists, choose_places, choose_sources, find_blocks
from growkit.plan.change import Change
from growkit.settings.depths import DepthSettings, renumber
from growkit.steps._plan import Attributes, Count, Plan
from growkit.steps._step import Only, Skip, Step, Strict
from growkit.steps._trial import Proof, Trial
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor
from growkit.trace.paths import Source
from growkit.trace.tensors import is_lazy, named_tensors, swap_tensors


class Insertion(BaseModel, frozen=True):
    """The new blocks of one list."""

    path: str
    # The names of its children before.
    names: tuple[str, ...]
    # For each place in the new list, the old place of the block that is there or is copied there.
    order: tuple[Count, ...]
    # Attributes that have an entry for each block.
    entries: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        is_whole = list(dict.fromkeys(self.order)) == list(range(len(self.names)))
        if not (is_whole and 0 < len(self.names) < len(self.order)):
            raise ValueError(f"the new blocks of {self.path} make no sense")
        return self

    def placed(self) -> Iterator[tuple[str, str, bool]]:
        """Each child's new name, its source's old name, and whether it is a copy, as later ones are."""
        stem, first = _numbered(self.names[0])
        is_numbered = first is not None and all(
            _numbered(n) == (stem, first + i) for i, n in enumerate(self.names)
        )
        taken, seen = set(self.names), set()
        for place, old in enumerate(self.order):
            name = f"{stem}{(first or 0) + place}" if is_numbered else self.names[old]
            while not is_numbered and old in seen and name in taken:
                name += "_copy"
            taken.add(name)
            yield name, self.names[old], old in seen
            seen.add(old)


def _numbered(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*?)(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


class Deepen(Step):
    """Add blocks to the model's lists of blocks. Each is a copy of a neighbour that starts as the identity.

    Args:
        blocks: How many to add. With the names of blocks for `where`, one after each by default.
        where: "even", "end", "stages" (that many at the end of each block list), or blocks to insert after.
        init: "preserve" for copies that start as the identity, or "copy" for plain ones, not exact.
        only: Glob patterns of the blocks or block lists that may be repeated.
        skip: Glob patterns of those that may not.
        strict: Raise if a block's copy fails verification, instead of choosing another.
    """

    kind = "deepen"
    amounts = ("blocks", "where")
    # Before widening, so that a total of parameters counts the new blocks.
    order = 20

    blocks: Annotated[
        Annotated[Whole, Field(ge=1, le=MAX_LAYERS)] | None,
        Field(description="Blocks to add, before any widening."),
    ] = None
    where: Annotated[
        Texts,
        Flag("PLACE"),
        Field(min_length=1, description="even (the default), end, stages, or the name of a block to follow."),
    ] = ("even",)
    init: Annotated[
        Literal["preserve", "copy"],
        Field(description="How new weights start (preserve). copy stacks blocks, and is not exact."),
    ] = "preserve"
    only: Only = ()
    skip: Skip = ()
    strict: Strict = False

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.blocks is None and self.where[0] in PLACES:
            raise RequestError("say how many blocks to add: blocks=, or --blocks")
        return self

    @property
    def is_exact(self) -> bool:
        return self.init == "preserve"

    def prove(self, trial: Trial) -> Proof:
        """Choose the blocks to copy. Those whose copies are not exact, or do not run, are passed over."""
        settings = DepthSettings(trial.model, block_lists(trial.trace.modules))
        blocks = find_blocks(trial.trace, self.only, self.skip, self.is_exact)
        while blocks:
            sources = self._sources(blocks)
            copied = [p for run in sources.values() for block in run for p in block.module.parameters()]
            check_memory(
                0 if trial.is_on_disk else sum(p.numel() * p.itemsize for p in copied if not p.is_cuda)
            )
            plan = next(DeepenPlan.of(sources, settings, self.is_exact))
            if (found := plan.tried(trial)) < math.inf:
                trial.notes += plan.notes
                return trial.proof(plan, {}, found)
            failure = trial.failure
            for joint in self._grow_parallel_lists(blocks, settings):
                if joint != plan and (found := joint.tried(trial)) < math.inf:
                    trial.notes += joint.notes
                    return trial.proof(joint, {}, found)
            alone = (
                (place, next(DeepenPlan.of({place: run}, settings, self.is_exact)))
                for place, run in sources.items()
            )
            failed = [
                place for place, single in alone if len(sources) == 1 or single.tried(trial) == math.inf
            ]
            if not failed or self.strict or self.where[0] not in PLACES:
                raise VerificationError(
                    f"new blocks after {some([b.path for b in failed or sources])} fail: {failure}; "
                    "choose other places with where="
                )
            trial.notes.append(f"passed over {some([block.path for block in failed])}: {failure}")
            blocks = [block for block in blocks if block not in failed]
        raise NothingToGrowError(f"no block can be repeated: {trial.failure}; widen the model instead")

    def _grow_parallel_lists(self, blocks: list[Block], settings: DepthSettings) -> Iterator["DeepenPlan"]:
        """Yield plans for a loop that takes from several lists at once, or counts to a stored number."""
        siblings = {block.parent: _siblings(settings.modules, block.parent) for block in blocks}
        leaders = {names[0]: parent for parent, names in reversed(siblings.items())}.values()
        leading = [block for block in blocks if block.parent in leaders or block.path in self.where]
        known, sources = {(block.parent, block.position): block for block in blocks}, {}

        def beside(block: Block, parent: str) -> Block:
            return known.get((parent, block.position)) or replace(block, parent=parent, identity=None)

        for place, run in self._sources(leading).items():
            for parent in siblings[place.parent]:
                sources[beside(place, parent)] = [beside(block, parent) for block in run]
        yield from DeepenPlan.of(sources, settings, self.is_exact)

    def _sources(self, blocks: list[Block]) -> dict[Block, list[Block]]:
        return choose_sources(blocks, choose_places(blocks, self.blocks, self.where), self.is_exact)


class DeepenPlan(Plan):
    kind = "blocks"

    insertions: tuple[Insertion, ...]
    # The parameters that are filled with a constant, by their new names.
    constants: dict[str, float]
    attributes: Attributes
    notes: Annotated[tuple[str, ...], Field(exclude=True)] = ()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(len(each.order) - len(each.names) for each in self.insertions) > MAX_LAYERS:
            raise ValueError(f"more than {MAX_LAYERS:,} blocks are added")
        return self

    @classmethod
    def of(cls, sources: dict[Block, list[Block]], settings: DepthSettings, is_exact: bool) -> Iterator[Self]:
        """Plan copies of `sources[block]` after each block, once for each way to edit the settings."""
        orders: dict[str, list[int]] = {}
        constants: dict[tuple[str, int], dict[str, float]] = {}
        for parent in dict.fromkeys(place.parent for place in sources):
            order = orders[parent] = []
            after = {place.position: place for place in sources if place.parent == parent}
            for position in range(len(children_of(settings.modules[parent]))):
                order.append(position)
                for block in sources[after[position]] if position in after else ():
                    if is_exact and block.identity:
                        own, last_norm = (
                            {n.removeprefix(block.path): v for n, v in c.items()} for c in block.identity
                        )
                        # Of a post-norm block and its copies, only the last keeps the gain of its last norm.
                        constants.setdefault((parent, len(order) - 1), {}).update(last_norm)
                        constants[parent, len(order)] = own
                    order.append(block.position)
        for edits in settings.edits(orders):
            insertions = {
                path: Insertion(
                    path=path,
                    names=tuple(children_of(settings.modules[path])),
                    order=tuple(order),
                    entries=edits.entries[path],
                )
                for path, order in orders.items()
            }
            names = {path: [name for name, *_ in each.placed()] for path, each in insertions.items()}
            filled = {
                join(path, names[path][place]) + n: v
                for (path, place), own in constants.items()
                for n, v in own.items()
            }
            yield cls(
                insertions=tuple(insertions.values()),
                constants=filled,
                attributes=edits.attributes,
                notes=tuple(edits.notes),
            )

    def tried(self, trial: Trial) -> float:
        """Verify the plan. Return the difference if it passes, and infinity if not."""
        if not trial.passes(self, found := trial.difference(self, {})):
            return math.inf
        shortage = cache_shortage(trial.model)
        with trial.installed(self, {}) as grown:
            if cache_shortage(grown) > shortage:
                trial.failure = "transformers' generate would make a cache with too few layers"
                return math.inf
            trace = trace_model(grown, trial.examples)
            # The search for unreached layers calls them by itself.
            asked = {i for i, traced in enumerate(trace.paths) if traced.path.source is not Source.LAYER}
            called = [
                f"{path}."
                for path, calls in trace.calls.items()
                if any(not call.outputs or call.outputs[0].meta["path"] in asked for call in calls)
            ]
            if idle := [
                path for path in self.change.added if not any(c.startswith(f"{path}.") for c in called)
            ]:
                trial.failure = f"the model's code never calls {idle[0]}"
        return math.inf if idle else found

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        super().install(model, tensors)
        for insertion in self.insertions:
            children = children_of(model.get_submodule(insertion.path))
            if tuple(children) != insertion.names:
                raise ValueError(f"{insertion.path} has other children than those that were deepened")
            placed = list(insertion.placed())
            blocks = [_copy(model, children[old]) if is_new else children[old] for _, old, is_new in placed]
            for place, (block, old) in enumerate(zip(blocks, insertion.order, strict=True)):
                renumber(block, place - old)
            children.clear()
            children.update((name, block) for (name, *_), block in zip(placed, blocks, strict=True))
            for path in insertion.entries:
                entries = attributes.read(model, path)
                attributes.write(model, path, type(entries)(entries[old] for old in insertion.order))
            follow_blocks(
                model,
                [
                    (join(insertion.path, name), join(insertion.path, old), is_new)
                    for name, old, is_new in placed
                ],
            )
        current = named_tensors(model)
        swap_tensors(model, {name: _filled(current[name], value) for name, value in self.constants.items()})

    def revert_config(self, holder: nn.Module) -> None:
        super().revert_config(holder)
        for insertion in self.insertions:
            for path in (path for path in insertion.entries if path.startswith("config.")):
                entries = zip(attributes.read(holder, path), insertion.placed(), strict=True)
                attributes.write(holder, path, [entry for entry, (*_, is_new) in entries if not is_new])

    def record(self) -> Change:
        placed = [
            (join(each.path, name), join(each.path, old), is_new)
            for each in self.insertions
            for name, old, is_new in each.placed()
        ]
        return Change(
            attributes=self.attributes,
            moved={old: path for path, old, is_new in placed if not is_new and old != path},
            added={path: old for path, old, is_new in placed if is_new},
            overwritten=tuple(self.constants),
        )

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(attributes={path: v for path, v in self.attributes.items() if path not in names})

    def describe(self, layers: Sequence[str]) -> str:
        return f"Added {len(layers)} block(s): {some(list(layers), 8)}"


def _siblings(modules: Mapping[str, nn.Module], name: str) -> list[str]:
    """The lists of the same length in the same module, with this one."""
    home, length = name.rpartition(".")[0], len(children_of(modules[name]))
    beside = {join(home, key): child for key, child in children_of(modules[home]).items()}
    lists = [
        path for path, child in beside.items() if isinstance(child, nn.ModuleList) and len(child) == length
    ]
    return [path for path in lists if path in modules] if name in lists else [name]


def _copy(model: nn.Module, block: nn.Module) -> nn.Module:
    """A new block is there to learn, even if its source is frozen."""
    copy = copy_part(model, block)
    is_frozen = not is_lazy(copy) and not any(parameter.requires_grad for parameter in copy.parameters())
    return copy.requires_grad_() if is_frozen else copy


def _filled(like: torch.Tensor, value: float) -> torch.Tensor:
    make = partial(torch.full, tuple(like.shape), value, dtype=like.dtype, device=like.device)
    return (
        LazyTensor.of(like.shape, like.dtype, like.device, make) if isinstance(like, LazyTensor) else make()
    )
