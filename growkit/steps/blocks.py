"""Deepening: new blocks in a model's block lists, as copies of their neighbours."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from growkit.apply.copying import copy_part
from growkit.errors import NothingToGrowError, RequestError, VerificationError, some
from growkit.integrations.timm import follow_blocks
from growkit.integrations.transformers import cache_shortage
from growkit.limits import MAX_LAYERS, check_memory
from growkit.plan.block_facts import PER_BLOCK, BlockFacts, renumber
from growkit.plan.blocks import PLACES, Block, choose_places, choose_sources, find_blocks
from growkit.plan.request import Request
from growkit.steps._step import Step, count
from growkit.steps._trial import Growth, Trial
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor
from growkit.trace.paths import Source
from growkit.trace.tensors import is_lazy, named_tensors, swap_tensors


class Insertion(NamedTuple):
    """The new blocks of one list."""

    path: str
    # The names of its children before.
    names: tuple[str, ...]
    # For each place in the new list, the old place of the block that is there or is copied there.
    order: tuple[int, ...]
    # Attributes that have an entry for each block.
    entries: tuple[str, ...] = ()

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


@dataclass(frozen=True)
class Blocks(Step):
    kind = "blocks"
    insertions: tuple[Insertion, ...]
    # The parameters that are filled with a constant, by their new names.
    constants: dict[str, float]

    @classmethod
    def check(cls, request: Request) -> None:
        if request.blocks is None and request.where[0] in PLACES:
            raise RequestError("say how many blocks to add: deepen(blocks=), or --blocks")
        if request.has_amount or request.init not in ("preserve", "copy"):
            raise RequestError("new blocks take no width, and their init is preserve or copy")

    @classmethod
    def propose(cls, trial: Trial) -> Growth:
        """Blocks whose copies turn out not to be exact, or not to run, are passed over."""
        request, facts = trial.request, BlockFacts(trial.model)
        blocks = find_blocks(trial.trace, request)
        while blocks:
            sources = choose_sources(blocks, choose_places(blocks, request), request.is_exact)
            copied = [p for run in sources.values() for block in run for p in block.module.parameters()]
            check_memory(
                0 if is_lazy(trial.model) else sum(p.numel() * p.itemsize for p in copied if not p.is_cuda)
            )
            step = cls._of(sources, facts, request)
            if (found := step.tried(trial)) < math.inf:
                return trial.growth(step, {}, found)
            failure = trial.failure
            for joint in cls._in_step(blocks, facts, request):
                if joint != step and (found := joint.tried(trial)) < math.inf:
                    return trial.growth(joint, {}, found)
            alone = ((place, cls._of({place: run}, facts, request)) for place, run in sources.items())
            failed = [
                place for place, single in alone if len(sources) == 1 or single.tried(trial) == math.inf
            ]
            if not failed or request.strict or request.where[0] not in PLACES:
                raise VerificationError(
                    f"new blocks after {some([b.path for b in failed or sources])} fail: {failure}; "
                    "choose other places with where="
                )
            trial.notes.append(f"passed over {some([block.path for block in failed])}: {failure}")
            blocks = [block for block in blocks if block not in failed]
        raise NothingToGrowError(f"no block can be repeated: {trial.failure}; widen the model instead")

    def tried(self, trial: Trial) -> float:
        """The difference if the step passes, and infinity if not."""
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
                path for path in self.added(grown) if not any(c.startswith(f"{path}.") for c in called)
            ]:
                trial.failure = f"the model's code never calls {idle[0]}"
        return math.inf if idle else found

    @classmethod
    def _in_step(cls, blocks: list[Block], facts: BlockFacts, request: Request) -> Iterator[Self]:
        """For a loop that takes from several lists at once, or that counts to a number of any name."""
        siblings = {block.parent: facts.siblings(block.parent) for block in blocks}
        leaders = {names[0]: parent for parent, names in reversed(siblings.items())}.values()
        leading = [block for block in blocks if block.parent in leaders or block.path in request.where]
        known, sources = {(block.parent, block.position): block for block in blocks}, {}

        def beside(block: Block, parent: str) -> Block:
            return known.get((parent, block.position)) or replace(block, parent=parent, identity=None)

        for place, run in choose_sources(leading, choose_places(leading, request), request.is_exact).items():
            for parent in siblings[place.parent]:
                sources[beside(place, parent)] = [beside(block, parent) for block in run]
        yield (step := cls._of(sources, facts, request))
        for name, old, new, _ in step.insertions:
            for path in facts.numbers_beside(name):
                yield replace(step, attributes=step.attributes | {path: (len(old), len(new))})

    @classmethod
    def _of(cls, sources: dict[Block, list[Block]], facts: BlockFacts, request: Request) -> Self:
        orders: dict[str, list[int]] = {}
        constants: dict[tuple[str, int], dict[str, float]] = {}
        for parent in dict.fromkeys(place.parent for place in sources):
            order = orders[parent] = []
            after = {place.position: place for place in sources if place.parent == parent}
            for position in range(facts.length(parent)):
                order.append(position)
                for block in sources[after[position]] if position in after else ():
                    if request.is_exact and block.identity:
                        own, last_norm = (
                            {n.removeprefix(block.path): v for n, v in c.items()} for c in block.identity
                        )
                        # Of a post-norm block and its copies, only the last keeps the gain of its last norm.
                        constants.setdefault((parent, len(order) - 1), {}).update(last_norm)
                        constants[parent, len(order)] = own
                    order.append(block.position)
        insertions = {
            path: Insertion(
                path, tuple(children_of(facts.modules[path])), tuple(order), facts.entries(orders, path)
            )
            for path, order in orders.items()
        }
        names = {path: [name for name, *_ in insertion.placed()] for path, insertion in insertions.items()}
        return cls(
            tuple(insertions.values()),
            {
                join(path, names[path][place]) + n: v
                for (path, place), own in constants.items()
                for n, v in own.items()
            },
            attributes=facts.counts(
                {path: len(order) - facts.length(path) for path, order in orders.items()}
            ),
            seed=request.seed,
        )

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

    def renamed(self, name: str) -> str:
        for insertion in self.insertions:
            for new, old, is_new in insertion.placed() if name.startswith(insertion.path) else ():
                if not is_new and name.startswith(prefix := f"{join(insertion.path, old)}."):
                    return f"{join(insertion.path, new)}.{name.removeprefix(prefix)}"
        return name

    def source_of(self, name: str) -> str:
        for insertion in self.insertions:
            for new, old, is_new in insertion.placed() if name.startswith(insertion.path) else ():
                if is_new and name.startswith(prefix := f"{join(insertion.path, new)}."):
                    return self.renamed(f"{join(insertion.path, old)}.{name.removeprefix(prefix)}")
        return name

    def overwritten(self) -> list[str]:
        return list(self.constants)

    def added(self, model: nn.Module) -> list[str]:
        return self.extended()

    def extended(self) -> list[str]:
        return [
            join(each.path, name) for each in self.insertions for name, _, is_new in each.placed() if is_new
        ]

    def describe(self) -> str:
        return f"Added {len(self.extended())} block(s): {some(self.extended(), 8)}"

    def encode(self) -> dict[str, Any]:
        insertions = [insertion._asdict() for insertion in self.insertions]
        return {
            "insertions": insertions,
            "constants": self.constants,
            "attributes": self.attributes,
            "seed": self.seed,
        }

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Self:
        insertions = tuple(
            Insertion(
                str(each["path"]),
                tuple(map(str, each["names"])),
                tuple(map(count, each["order"])),
                tuple(each["entries"]),
            )
            for each in data["insertions"]
        )
        for path, names, order, entries in insertions:
            is_whole = list(dict.fromkeys(order)) == list(range(len(names))) and 0 < len(names) < len(order)
            if not is_whole or not all(PER_BLOCK.fullmatch(entry.rpartition(".")[2]) for entry in entries):
                raise ValueError(f"the new blocks of {path} make no sense")
        if sum(len(each.order) - len(each.names) for each in insertions) > MAX_LAYERS:
            raise ValueError(f"more than {MAX_LAYERS:,} blocks are added")
        changes = {path: (old, new) for path, (old, new) in data["attributes"].items()}
        constants = {name: float(value) for name, value in data["constants"].items()}
        return cls(insertions, constants, attributes=changes, seed=count(data["seed"]))

    def least_size(self, model: nn.Module) -> int:
        sources = (
            join(each.path, old) for each in self.insertions for _, old, is_new in each.placed() if is_new
        )
        return sum(
            parameter.numel() for path in sources for parameter in model.get_submodule(path).parameters()
        )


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
