"""The attributes and config fields that change when blocks are added."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from torch import nn

from growkit.errors import Attempt
from growkit.integrations import adapters
from growkit.integrations.transformers import has_config
from growkit.settings import names
from growkit.settings.layer_numbers import Reference, references
from growkit.settings.lists import BlockLists, Orders, plain_lists, with_copies
from growkit.settings.periods import builds_alike, in_pattern, period_of_list
from growkit.settings.rebuild import Rebuild, configs_in
from growkit.settings.solver import Edits, Outline, Solution, Solver
from growkit.trace import attributes
from growkit.trace.attributes import join

# Each further way to edit the settings costs a verification.
_MOST_WAYS = 12


class DepthEdits(NamedTuple):
    """One way in which the settings may follow the new blocks."""

    attributes: Edits
    # For each block list, the attributes that have an entry for each of its blocks.
    entries: dict[str, tuple[str, ...]]
    notes: list[str]


class DepthSettings:
    """What a model says of its blocks besides their weights. `lists` are the paths of its block lists."""

    def __init__(self, model: nn.Module, lists: Collection[str]) -> None:
        self.model, self.lists = model, BlockLists(model, lists)
        self.references = list(references(self.lists))
        self.numbers = {path: n for path, n in attributes.numbers(model).items() if type(n) is int}
        self.solvers = []
        for config in configs_in(list(self.lists.modules.items())):
            with Attempt(f"building from {config.title}"):
                self.solvers += [Solver(model, config)] if config.can_rebuild(model) else []

    def edits(self, orders: Orders) -> Iterator[DepthEdits]:
        """Yield the likeliest edits for these new blocks, and then others, in case verification fails."""
        seen: list[DepthEdits] = []
        for way in islice((way for way in self._ways(orders) if way not in seen), _MOST_WAYS):
            seen.append(way)
            yield self._with_counts(way, orders)

    def keep_patterns(self, orders: Orders) -> Orders:
        """Move the new blocks, if at these places they would break a pattern or change the old blocks."""
        inside, at_end = dict(orders), {}
        for name, order in orders.items():
            period = period_of_list(self.lists, name, self._entries(name, orders), self.numbers)
            at_end[name] = in_pattern(order, period, at_end=True)
            if period > 1:
                inside[name] = in_pattern(order, period)
        for each in (inside, at_end, orders):
            solutions = self._solutions(next(self._ways(each)), each)
            if all(builds_alike(solver.built, solution, each) for solver, solution in solutions):
                return each
        return inside

    def _ways(self, orders: Orders) -> Iterator[DepthEdits]:
        """Yield edits of the attributes that name blocks, with the lists that get longer."""
        moving = [reference for reference in self.references if reference.target in orders]

        def moved(changed: Reference | None, turn: int) -> Edits:
            edits: Edits = {}
            for each in moving:
                meaning = changed.meanings[turn] if changed and each.repeats(changed) else each.meanings[0]
                edits.update(each.edits(meaning, orders[each.target]))
            return edits

        named = {name: self._entries(name, orders) for name in orders}
        # A list that the code reads may have an entry for each block, whatever its name.
        read = {name: self._entries(name, orders, if_read=True) for name in orders}
        turns = sorted(
            ((each, turn) for each in moving for turn in range(1, len(each.meanings))),
            key=lambda pair: pair[1],
        )
        for changed, turn in [(None, 0), *turns]:
            edits = moved(changed, turn)
            for entries in (named, read):
                # A list of numbers that could be either has entries first, and names blocks in later ways.
                either = {path for paths in entries.values() for path in paths} & edits.keys()
                as_entries, as_numbers = (set(), either) if changed else (either, set())
                yield DepthEdits(
                    {path: edit for path, edit in edits.items() if path not in as_entries},
                    {name: tuple(p for p in paths if p not in as_numbers) for name, paths in entries.items()},
                    [],
                )

    def _entries(self, name: str, orders: Orders, *, if_read: bool = False) -> tuple[str, ...]:
        """The attributes, such as `layer_types`, that have an entry for each block of the list `name`."""
        taken = {each.path for each in self.references if each.meanings[0] and not each.is_guess}
        found = []
        for owner in self.lists.owners:
            for key, value in owner.items:
                if not self.lists.has_entries_for(value, name) or (path := join(owner.path, key)) in taken:
                    continue
                if names.PER_BLOCK.fullmatch(key) or (if_read and self.lists.is_read(owner, key)):
                    # One that stands for several lists follows only if they grow alike.
                    meant = self.lists.of_length(path, self.lists.length(name))
                    if meant[:1] == [name] and all(orders.get(other) == orders[name] for other in meant):
                        found.append(path)
        return tuple(found)

    def _new_values(self, way: DepthEdits, orders: Orders) -> dict[str, Any]:
        values = {path: new for path, (_, new) in way.attributes.items()}
        for name, paths in way.entries.items():
            values |= {path: with_copies(attributes.read(self.model, path), orders[name]) for path in paths}
        return values

    def _solutions(self, way: DepthEdits, orders: Orders) -> Iterator[tuple[Solver, Solution]]:
        """For each config around a list that grows, find the fields that give the lists their lengths."""
        values = self._new_values(way, orders)
        lengths = {
            name: self.lists.length(name)
            for name in self.lists.paths
            if not self.lists.is_inside(name, orders)
        }
        lengths |= {name: len(order) for name, order in orders.items()}
        sizes = {join(name, "len"): length for name, length in lengths.items()}
        for solver in (solver for solver in self.solvers if any(map(solver.config.covers, orders))):
            wanted = Outline({key: size for key, size in sizes.items() if key in solver.original.sizes}, {})
            given = {path: value for path, value in values.items() if solver.config.covers(path)}
            yield solver, solver.solve(wanted, given)

    def _with_counts(self, way: DepthEdits, orders: Orders) -> DepthEdits:
        """Add the counts of blocks: by a rebuild where a config states them, and else by their names."""
        values, counts, notes = self._new_values(way, orders), self._named_counts(orders), []
        guessed = {each.path for each in self.references if each.is_guess} & way.attributes.keys()
        by_name = {
            path
            for path in values.keys() - way.attributes.keys()
            if names.PER_BLOCK.fullmatch(names.name_of(path))
        }
        stated: Edits = {}
        for solver, solution in self._solutions(way, orders):
            config, built = solver.config, None if solution.wrong_sizes else solution.built
            if built and (config.binds or _has_values(built, values)):
                stated |= solver.consequences(solution, self.numbers) | self._changed_lists(
                    solver.built, built
                )
                counts = {path: edit for path, edit in counts.items() if not config.covers(path)}
                by_name = {path for path in by_name if not config.covers(path)}
            elif not config.binds:
                # With its old count it builds a model that refuses the weights, and not another function.
                counts = {path: edit for path, edit in counts.items() if path not in solver.built.fields}
                notes.append(config.stale_note("the new blocks"))
        lists = values.keys() | {path for path, (old, _) in stated.items() if not isinstance(old, int)}
        edits = {
            path: edit
            for path, edit in (counts | stated).items()
            if path not in values
            and path.rpartition(".")[0] not in lists
            and not self.lists.is_inside(path, orders)
        }
        notes += names.guess_notes(sorted(guessed | by_name | counts.keys()))
        moves_blocks = any(order.index(max(order)) > max(order) for order in orders.values())
        if moves_blocks and has_config(self.model) and not adapters.has_any(self.model):
            notes.append(adapters.RENUMBERED)
        return DepthEdits(edits | way.attributes, way.entries, notes)

    def _changed_lists(self, before: Rebuild, after: Rebuild) -> Edits:
        """The model's lists that the constructor now makes otherwise, such as a backbone's stage names."""
        old, new = (plain_lists(built.module, built.config.path) for built in (before, after))
        own = {path: value for path, value in plain_lists(self.model).items() if old.get(path) == value}
        return {path: (value, new[path]) for path, value in own.items() if new.get(path, value) != value}

    def _named_counts(self, orders: Orders) -> Edits:
        """Numbers that are named like a count of blocks. One for several lists follows if they grow alike."""
        edits = {}
        for path, old in self.numbers.items():
            if names.BLOCK_COUNT.fullmatch(path.rpartition(".")[2]):
                lengths = {len(orders.get(name, ())) for name in self.lists.of_length(path, old)}
                if len(lengths) == 1 and 0 not in lengths:
                    edits[path] = old, lengths.pop()
        return edits


def _has_values(built: Rebuild, values: Mapping[str, Any]) -> bool:
    """Whether a rebuilt module has these values, rates of dropout aside."""
    for path, value in values.items():
        with suppress(LookupError):
            own = (
                attributes.read(built.module, built.config.inner(path))
                if built.config.covers(path)
                else value
            )
            if own != value and not names.RANDOMNESS.search(path):
                return False
    return True


def renumber(block: nn.Module, shift: int) -> None:
    """Move the indices, such as the `layer_idx` that picks a block's place in a key-value cache."""
    for module in block.modules():
        for key, value in vars(module).items():
            if type(value) is int and names.BLOCK_INDEX.fullmatch(key):
                vars(module)[key] = value + shift


def follow_new_blocks(model: nn.Module, name: str, order: Sequence[int], entries: Collection[str]) -> None:
    """Bring the lists of entries and the adapters up to date, once the list `name` has its new blocks."""
    for path in entries:
        attributes.write(model, path, with_copies(attributes.read(model, path), order))
    adapters.follow_layers(model)
    adapters.accept_earlier_adapters(model.get_submodule(name), order)
