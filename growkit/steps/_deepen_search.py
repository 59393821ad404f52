"""Search for places at which new blocks are exact and can learn."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn

from growkit.integrations import diffusers
from growkit.integrations.transformers import cache_shortage, has_config
from growkit.limits import check_memory
from growkit.plan.block_lists import CONTAINERS, BlockList, block_lists
from growkit.plan.blocks import Block, usual_blocks
from growkit.plan.places import Layout, Sources, backward_lists, choose_places, choose_sources, layout_of
from growkit.settings.depths import DepthEdits, DepthSettings
from growkit.settings.names import BLOCK_INDEX
from growkit.steps._deepen_plan import DeepenPlan, Insertion
from growkit.steps._deepen_tables import with_tables
from growkit.steps._plan import Attributes
from growkit.steps._trial import Proof, Trial
from growkit.torch_private import children_of
from growkit.trace.attributes import ancestors, join
from growkit.trace.code import has_users_code
from growkit.trace.paths import PathKind
from growkit.trace.tensors import named_tensors
from growkit.verify.alive import unread_blocks
from growkit.verify.bisection import find_faults
from growkit.verify.reference import follow

# After so many places of a list have failed, only every second one of the rest is tried, and so on.
_PATIENCE = 4
_GIVEN = (PathKind.GIVEN, PathKind.TRAINING)


class Verdict(NamedTuple):
    """What verification found of a plan."""

    difference: float
    # Why it fails, if it does.
    failure: str = ""
    # The new blocks that the model's code never calls.
    uncalled: Sequence[str] = ()


def judge(trial: Trial, plan: DeepenPlan) -> Verdict:
    """Check that a plan is exact, that `generate` has a cache for it, and that each new block is read."""
    tensors = trial.grow(plan)
    if not trial.passes(plan, found := trial.difference(plan, tensors)):
        return Verdict(found, trial.failure)
    shortage = cache_shortage(trial.model)
    with trial.installed(plan, tensors) as grown:
        if cache_shortage(grown) > shortage:
            return Verdict(found, "transformers' generate would make a cache with too few layers")
        given = {name for each in trial.trace.paths if each.path.kind in _GIVEN for name in each.reached}
        in_given = {path for name in given for path in ancestors(name)}
        watched: dict[bool, dict[str, list[torch.Tensor]]] = {True: {}, False: {}}
        for path, names in plan.constants_by_block().items():
            watched[plan.change.added[path] in in_given][path] = _watched(grown.get_submodule(path), names)
        # The copy of a block that the examples run has to be read there, and not just by some other method.
        paths = [follow(case.path, [plan.change]) for case in trial.reference.cases]
        unread = unread_blocks(grown, (path for path in paths if path.kind in _GIVEN), watched[True])
        unread |= unread_blocks(grown, paths, watched[False])
    if uncalled := [path for path, is_called in unread.items() if not is_called]:
        return Verdict(found, f"the model's code never calls {uncalled[0]}", uncalled)
    return Verdict(found, f"no gradient from the outputs reaches {next(iter(unread))}" if unread else "")


def _watched(block: nn.Module, filled: Iterable[str]) -> list[torch.Tensor]:
    """The tensors that let a block's result through: those that silence it, if any do."""
    tensors = named_tensors(block)
    return [tensors[name] for name in filled if name in tensors] or list(block.parameters())


class PlaceSearch:
    """Tries the places that were asked for, and passes over those that fail.

    Args:
        blocks: Those that may be copied, in the order in which they run.
        count, where, is_exact: As for `Deepen`.
    """

    def __init__(
        self, trial: Trial, blocks: list[Block], count: int | None, where: Sequence[str], is_exact: bool
    ) -> None:
        self.trial, self.blocks, self.count, self.where, self.is_exact = trial, blocks, count, where, is_exact
        self.modules, self.backward = dict(trial.trace.modules), backward_lists(blocks)
        self.known = {block.path: block for block in blocks}
        self.settings = DepthSettings(trial.model, block_lists(trial.trace.modules))
        self.verdicts: dict[str, Verdict] = {}
        # Why the first plan failed; and the places that were passed over, by the reason.
        self.failure = ""
        self.passed_over: dict[str, list[str]] = {}

    def prove(self, may_move: bool) -> Proof | None:
        """Prove a plan, if any passes. Chains come last: a longer list is what a constructor can build."""

        chainable = [block for block in self.blocks if self._is_chainable(block)]
        can_chain = chainable and (may_move or chainable == self.blocks)
        for blocks, as_chains in [(self.blocks, False), *[(chainable, True)] * bool(can_chain)]:
            self.passed_over = {}
            if passed := self._search(blocks, as_chains, may_move):
                plan, verdict = passed
                self.trial.notes += plan.notes
                return self.trial.proof(plan, self.trial.grow(plan), verdict.difference)
        return None

    def _search(
        self, blocks: list[Block], as_chains: bool, may_move: bool
    ) -> tuple[DeepenPlan, Verdict] | None:
        failures: Counter[BlockList] = Counter()
        while blocks:
            sources = self._sources(blocks)
            copied = [p for run in sources.values() for block in run for p in block.module.parameters()]
            on_cpu = sum(p.numel() * p.itemsize for p in copied if not p.is_cuda)
            check_memory(0 if self.trial.is_on_disk else on_cpu)
            for plan in self._plans(sources, as_chains, blocks):
                if not (verdict := self._verdict(plan)).failure:
                    return plan, verdict
            verdict = min(map(self._verdict, self._plans(sources, as_chains)), key=attrgetter("difference"))
            self.failure = self.failure or verdict.failure
            if not may_move:
                break
            failed, why = self._at_fault(blocks, sources, verdict, as_chains)
            self.passed_over.setdefault(why, []).extend(block.path for block in failed)
            failures.update({block.home for block in failed})
            blocks = _thinned([block for block in blocks if block not in failed], failures)
        return None

    def _at_fault(
        self, blocks: list[Block], sources: Sources, verdict: Verdict, as_chains: bool
    ) -> tuple[set[Block], str]:
        """Return the places to pass over after a plan has failed, and why."""
        if self._unread.intersection(sources):
            return self._unread.intersection(blocks), "no gradient from the outputs reaches them"
        if verdict.uncalled and not as_chains:
            lists = {path.rpartition(".")[0] for path in verdict.uncalled}
            return {block for block in blocks if block.parent in lists}, verdict.failure

        def passes(part: list[Block]) -> bool:
            plans = self._plans({place: sources[place] for place in part}, as_chains)
            return any(not self._verdict(plan).failure for plan in plans)

        return set(find_faults(list(sources), passes)), verdict.failure

    @cached_property
    def _unread(self) -> set[Block]:
        """The old blocks that nothing reads, such as those behind the layer from which features are taken."""
        watched = {
            block.path: _watched(
                block.module, (name.removeprefix(f"{block.path}.") for name in _constants(block))
            )
            for block in self.blocks
        }
        unread = unread_blocks(self.trial.model, (case.path for case in self.trial.reference.cases), watched)
        return {block for block in self.blocks if block.path in unread}

    def _verdict(self, plan: DeepenPlan) -> Verdict:
        if (key := repr(plan.encode())) not in self.verdicts:
            self.verdicts[key] = judge(self.trial, plan)
        return self.verdicts[key]

    def _sources(self, blocks: list[Block]) -> Sources:
        usual = set(usual_blocks(blocks))
        blocks = [block for block in blocks if block in usual or block.path in self.where]
        return choose_sources(
            blocks, choose_places(blocks, self.count, self.where), self.backward, self.is_exact
        )

    def _plans(
        self, sources: Sources, as_chains: bool, blocks: list[Block] | None = None
    ) -> Iterator[DeepenPlan]:
        """Yield plans for these places, the likeliest first. With `blocks`, some may use other places."""
        if as_chains:
            yield self._chains(sources)
            return
        layout = layout_of(sources, self.backward)
        if blocks and self.where[0] in ("even", "stages"):
            yield from self._for_layout(self._in_pattern(layout, blocks))
        yield from self._for_layout(layout)
        # A loop may take from several lists at once. The first of them then says where all grow.
        beside = {block.home: self._parallel_lists(block.home) for block in blocks or sources}
        if blocks:
            leaders = {lists[0]: home for home, lists in reversed(beside.items())}.values()
            leading = [block for block in blocks if block.home in leaders or block.path in self.where]
            layout = layout_of(self._sources(leading), self.backward)
        yield from self._for_layout(
            {other: order for home, order in layout.items() for other in beside[home]}
        )

    def _in_pattern(self, layout: Layout, blocks: list[Block]) -> Layout:
        """Move the new blocks so that a repeating pattern of layer kinds goes on, if `blocks` allow that."""
        orders = {
            home.path: order
            for home, order in layout.items()
            if home.is_container and home not in self.backward
        }
        kept = self.settings.keep_patterns(orders)
        moved = {home: list(kept[home.path]) if home.path in orders else own for home, own in layout.items()}
        allowed = {(block.home.path, block.position) for block in blocks}
        copied = (
            (home.path, old)
            for home, order in moved.items()
            for old, count in Counter(order).items()
            if count > 1
        )
        return moved if allowed.issuperset(copied) else layout

    def _parallel_lists(self, home: BlockList) -> list[BlockList]:
        """The ModuleLists of the same length in the same module, with this one."""
        owner = home.path.rpartition(".")[0]
        lists = [
            BlockList(join(owner, name), tuple(children_of(child)))
            for name, child in children_of(self.modules[owner]).items()
            if isinstance(child, nn.ModuleList)
            and len(child) == len(home.names)
            and join(owner, name) in self.modules
        ]
        return lists if home in lists else [home]

    def _for_layout(self, layout: Layout) -> Iterator[DeepenPlan]:
        """Yield a plan for each way in which the attributes and configs may follow."""
        orders = {home.path: order for home, order in layout.items() if home.is_container}
        # Lists with one order are taken from by one loop, and so run the same way.
        backward = [order for home, order in layout.items() if home in self.backward]
        for edits in self.settings.edits(orders) if orders else [DepthEdits({}, {}, [])]:
            insertions = [
                Insertion(
                    path=home.path,
                    names=home.names,
                    order=tuple(order),
                    entries=edits.entries[home.path] if home.is_container else (),
                    is_backward=any(order is other for other in backward),
                )
                for home, order in layout.items()
            ]
            renamed = {path: edit for each in insertions for path, edit in self._lists_of_names(each).items()}
            for counts in self._counts(layout):
                yield (plan := self._plan(insertions, edits.attributes | renamed | counts, edits.notes))
                # A model that does not even run may lack the new blocks' slices of some tensor.
                if self._verdict(plan).difference == math.inf and (more := with_tables(self.trial, plan)):
                    yield more

    def _lists_of_names(self, insertion: Insertion) -> Attributes:
        """Edit the attributes that list the blocks' names, as for `for name in self.names`."""
        new = [name for name, *_ in insertion.placed()]
        return {
            join(owner, key): (value, type(value)(new))
            for owner in (insertion.path, insertion.path.rpartition(".")[0])
            for key, value in vars(self.modules[owner]).items()
            if type(value) in (list, tuple)
            and all(type(item) is str for item in value)
            and tuple(value) == insertion.names
        }

    def _counts(self, layout: Layout) -> Iterator[Attributes]:
        """Yield no edit, and then each number that a loop over numbered attributes may count to."""
        counts: dict[str, Attributes] = {}
        for home, order in ((home, order) for home, order in layout.items() if not home.is_container):
            for key, value in vars(self.modules[home.path]).items():
                if type(value) is int and value == len(home.names):
                    counts.setdefault(key, {})[join(home.path, key)] = value, len(order)
        yield from ({}, *counts.values())

    def _is_chainable(self, block: Block) -> bool:
        """Whether a chain may stand in for a block.

        A config that has to state the depth can't state a chain, and blocks with an index would share one
        place in a cache.
        """
        owners = [self.modules[path] for path in ancestors(block.path)]
        is_stated = any(has_config(owner) or diffusers.is_model(owner) for owner in owners)
        callers = [owner for owner in owners if type(owner) not in CONTAINERS]
        if not callers or (is_stated and not has_users_code(callers[-1])) or block.parts != (block.path,):
            return False
        return not any(BLOCK_INDEX.fullmatch(key) for part in block.module.modules() for key in vars(part))

    def _chains(self, sources: Sources) -> DeepenPlan:
        chains = [
            Insertion(path=place.path, names=("0",), order=(0,) * (len(run) + 1), is_chain=True)
            for place, run in sources.items()
        ]
        return self._plan(chains, {}, [])

    def _plan(self, insertions: list[Insertion], attributes: Attributes, notes: Sequence[str]) -> DeepenPlan:
        """Add the constants that make each new block return its input."""
        constants: dict[str, float] = {}
        borrowed: dict[str, str] = {}
        for insertion in insertions if self.is_exact else ():
            previous = original = ""
            for path, source, is_new in insertion.paths()[:: -1 if insertion.is_backward else 1]:
                block = self.known.get(source)
                if is_new and block and block.identity:
                    own, norm = ({n.removeprefix(source): v for n, v in c.items()} for c in block.identity)
                    constants |= {path + name: value for name, value in own.items()}
                    # The gain of a post-norm block's last norm moves to the last of the new blocks behind it.
                    for name in (name for name in norm if original + name in self.trial.trace.state_nodes):
                        constants[previous + name] = norm[name]
                        borrowed |= {path + name: original + name} if source != original else {}
                previous, original = path, original if is_new else source
        return DeepenPlan(
            insertions=tuple(insertions),
            constants=constants,
            attributes=attributes,
            borrowed=borrowed,
            notes=tuple(notes),
        )


def _constants(block: Block) -> Iterable[str]:
    return block.identity.constants if block.identity else ()


def _thinned(blocks: list[Block], failures: Counter[BlockList]) -> list[Block]:
    """Keep every second block of the lists that fail again and again, so that a refusal comes soon."""
    hopeless = {home for home, count in failures.items() if count > _PATIENCE}
    return [block for number, block in enumerate(blocks) if number % 2 == 0 or block.home not in hopeless]
