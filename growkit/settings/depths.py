"""The attributes and config fields that change when blocks are added."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import nn

from growkit.errors import Attempt
from growkit.integrations import adapters, layer_fields
from growkit.integrations.transformers import has_config
from growkit.settings import names
from growkit.settings.layer_numbers import references
from growkit.settings.lists import BlockLists, is_under, kinds_in, plain_lists, with_copies
from growkit.settings.periods import in_pattern, period_of
from growkit.settings.rebuild import configs_in
from growkit.settings.solver import Edits, Outline, Solution, Solver
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.code import words_of

# For each list that grows, the old place of the block that is at each new place, or is copied there.
Orders = Mapping[str, Sequence[int]]
# Each further way to edit the settings costs a verification.
_MOST_WAYS = 12


class DepthEdits(NamedTuple):
    attributes: Edits
    # For each block list, the attributes that have an entry for each of its blocks.
    entries: dict[str, tuple[str, ...]]
    notes: list[str]


class DepthSettings:
    """What a model says of its blocks besides their weights. `lists` are the paths of its block lists."""

    def __init__(self, model: nn.Module, lists: Collection[str]) -> None:
        self.model, self.lists = model, BlockLists(model, lists)
        self.modules, self.references = self.lists.modules, list(references(self.lists))
        self.numbers = {path: n for path, n in attributes.numbers(model).items() if type(n) is int}
        self.solvers = []
        for config in configs_in(list(self.modules.items())):
            with Attempt(f"building from {config.title}"):
                self.solvers += [Solver(model, config)] if config.can_rebuild(model) else []

    def edits(self, orders: Orders) -> Iterator[DepthEdits]:
        """The likeliest edits for these new blocks, and then others, for when those fail verification."""
        seen: list[Any] = []
        ways = (way for way in self._ways(orders) if way not in seen)
        for moved, entries in islice(ways, _MOST_WAYS):
            seen.append((moved, entries))
            yield self._completed(orders, moved, entries)

    def keep_patterns(self, orders: Orders) -> Orders:
        """Other places for as many new blocks, where these would break a pattern or change the old blocks."""
        periods = {name: self._period(name) for name in orders}
        inside = {
            n: in_pattern(order, periods[n]) if periods[n] > 1 else order for n, order in orders.items()
        }
        at_end = {name: in_pattern(order, periods[name], at_end=True) for name, order in orders.items()}
        return next((each for each in (inside, at_end, orders) if self._is_stated(each)), inside)

    def _ways(self, orders: Orders) -> Iterator[tuple[Edits, dict[str, tuple[str, ...]]]]:
        """Edits of the attributes that name blocks, each with the lists that get an entry for a new block."""
        moving = [reference for reference in self.references if reference.target in orders]
        likeliest = [(each, dict(each.edits(each.meanings[0], orders[each.target]))) for each in moving]
        first = {path: edit for _, edits in likeliest for path, edit in edits.items()}
        named, read = (
            {name: tuple(self._entries(orders, name, by)) for name in orders} for by in (False, True)
        )
        yield first, named
        # A list that the code reads may have an entry for each block, whatever its name.
        yield (
            {path: edit for path, edit in first.items() if not any(path in each for each in read.values())},
            read,
        )
        for turn in range(1, max((len(each.meanings) for each in moving), default=0)):
            for one in (each for each in moving if turn < len(each.meanings)):
                edits = {
                    p: edit for each, own in likeliest if not each.repeats(one) for p, edit in own.items()
                }
                for each in filter(one.repeats, moving):
                    edits.update(each.edits(one.meanings[turn], orders[each.target]))
                yield edits, named
                yield edits, read

    def _completed(self, orders: Orders, moved: Edits, entries: dict[str, tuple[str, ...]]) -> DepthEdits:
        """Add the counts of blocks: by a rebuild where a config states them, and else by their names."""
        longer, counts = self._longer(orders, entries), dict(self._counts(orders))
        guessed = {each.path for each in self.references if each.is_guess} & moved.keys()
        guessed |= counts.keys() | {path for path in longer if names.PER_BLOCK.fullmatch(names.name_of(path))}
        stated: Edits = {}
        for solver, solution in self._solutions(orders, moved, entries):
            if solution.built and not solution.wrong_sizes:
                before, after = (
                    plain_lists(built.module, solver.config.path) for built in (solver.built, solution.built)
                )
                own = {
                    path: value
                    for path, value in plain_lists(self.model).items()
                    if before.get(path) == value
                }
                stated |= {
                    path: (old, after[path]) for path, old in own.items() if after.get(path, old) != old
                }
                stated |= solver.consequences(solution, self.numbers)
                counts = {path: edit for path, edit in counts.items() if not solver.config.covers(path)}
                guessed = {path for path in guessed if path in moved or not solver.config.covers(path)}
        whole = {*longer, *moved, *(path for path, (old, _) in stated.items() if not isinstance(old, int))}
        edits = {
            path: edit
            for path, edit in (counts | stated).items()
            if path not in longer
            and path.rpartition(".")[0] not in whole
            and not self._is_in_block(path, orders)
        }
        return DepthEdits(
            edits | moved, entries, [*names.guess_notes(sorted(guessed)), *self._adapter_notes(orders)]
        )

    def _is_in_block(self, path: str, orders: Orders) -> bool:
        return any(
            is_under(path, join(name, child)) for name in orders for child in self.lists.children(name)
        )

    def _adapter_notes(self, orders: Orders) -> list[str]:
        moves = any(list(order[: max(order) + 1]) != sorted(set(order)) for order in orders.values())
        return (
            [adapters.RENUMBERED]
            if moves and has_config(self.model) and not adapters.has_any(self.model)
            else []
        )

    def _longer(self, orders: Orders, entries: Mapping[str, Collection[str]]) -> dict[str, Any]:
        return {
            path: with_copies(attributes.read(self.model, path), orders[name])
            for name, paths in entries.items()
            for path in paths
        }

    def _solutions(
        self, orders: Orders, moved: Edits, entries: Mapping[str, Collection[str]]
    ) -> Iterator[tuple[Solver, Solution]]:
        """For each config, the fields that give its lists their new lengths."""
        given = self._longer(orders, entries) | {path: new for path, (_, new) in moved.items()}
        lengths = {
            name: self.lists.length(name) for name in self.lists.paths if not self._is_in_block(name, orders)
        }
        lengths |= {name: len(order) for name, order in orders.items()}
        for solver in self.solvers:
            sizes = {
                key: n for name, n in lengths.items() if (key := join(name, "len")) in solver.original.sizes
            }
            yield (
                solver,
                solver.solve(Outline(sizes, {}), {p: v for p, v in given.items() if solver.config.covers(p)}),
            )

    def _is_stated(self, orders: Orders) -> bool:
        """Whether the configs build each old block as it was, and each new one with its source's shapes."""
        for solver, solution in self._solutions(orders, *next(self._ways(orders))):
            if (
                solution.wrong_sizes
                or not solution.built
                or not layer_fields.reads_back(solution.built.settings)
            ):
                return False
            for name, order in orders.items():
                if join(name, "len") in solver.original.sizes:
                    inner = name.removeprefix(solver.config.path).lstrip(".")
                    old, new = (
                        kinds_in(each.module.get_submodule(inner)) for each in (solver.built, solution.built)
                    )
                    if any(
                        kind != old[source]
                        if order.index(source) == place
                        else kind.layers != old[source].layers
                        for place, (kind, source) in enumerate(zip(new, order, strict=True))
                    ):
                        return False
        return True

    def _period(self, name: str) -> int:
        entries = {path: attributes.read(self.model, path) for path in self._entries({name: ()}, name, False)}
        entries = {path: own for path, own in entries.items() if type(own) is not dict}
        columns = [list(map(repr, own)) for path, own in entries.items() if not names.RANDOMNESS.search(path)]
        stated = {number for path, number in self.numbers.items() if names.words(path) & names.PERIOD}
        # Two blocks that differ only in a setting, such as Swin's shift, are one period.
        stated |= {2} if len({kind.layers for kind in self.lists.kinds(name)}) == 1 else set()
        for owner, _, field in (path.rpartition(".") for path in entries):
            stated.add(
                period_of(
                    list(
                        map(repr, layer_fields.usual_entries(attributes.read(self.model, owner), field) or ())
                    )
                )
            )
        return period_of(list(zip(self.lists.kinds(name), *columns, strict=True)), stated)

    def _counts(self, orders: Orders) -> Iterator[tuple[str, tuple[int, int]]]:
        """Numbers that are named like a count of blocks. One for several lists follows if they grow alike."""
        for path, old in self.numbers.items():
            if names.BLOCK_COUNT.fullmatch(path.rpartition(".")[2]):
                lengths = {len(orders.get(name, ())) for name in self.lists.of_length(path, old)}
                if len(lengths) == 1 and 0 not in lengths:
                    yield path, (old, lengths.pop())

    def _entries(self, orders: Orders, name: str, if_read: bool) -> Iterator[str]:
        """The lists, such as `layer_types`, that have an entry for each block of the list `name`."""
        taken = {each.path for each in self.references if each.meanings[0] and not each.is_guess}
        for path, owner, items in self.lists.owners:
            for key, value in items:
                if not self.lists.has_entries_for(value, name) or join(path, key) in taken:
                    continue
                is_read = if_read and isinstance(owner, nn.Module) and key in words_of(owner)
                if is_read or names.PER_BLOCK.fullmatch(key):
                    meant = self.lists.of_length(join(path, key), self.lists.length(name))
                    if meant[:1] == [name] and (
                        not orders[name] or all(orders.get(n) == orders[name] for n in meant)
                    ):
                        yield join(path, key)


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
