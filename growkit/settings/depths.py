"""What a model says of its blocks besides their weights: their number, an entry or an index for each."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.settings import names
from growkit.settings.rebuild import configs_in
from growkit.settings.solver import Outline, Solver
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join

# For each list that grows, the old place of the block that is at each new place, or is copied there.
Orders = Mapping[str, Sequence[int]]


class DepthEdits(NamedTuple):
    # For each path, the old value and the new.
    attributes: dict[str, tuple[Any, Any]]
    # For each block list, the attributes that have an entry for each of its blocks.
    entries: dict[str, tuple[str, ...]]
    notes: list[str]


def is_under(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


class DepthSettings:
    """`lists` are the paths of the model's block lists."""

    def __init__(self, model: nn.Module, lists: Collection[str]) -> None:
        self.model, self.modules, self.lists = model, dict(attributes.walk(model)), lists
        self.numbers = {path: n for path, n in attributes.numbers(model).items() if type(n) is int}
        self.solvers = []
        for config in configs_in(list(self.modules.items())):
            with Attempt(f"building from {config.title}"):
                self.solvers += [Solver(model, config)] if config.can_rebuild(model) else []

    def edits(self, orders: Orders) -> Iterator[DepthEdits]:
        """The likeliest edits for these new blocks, and then others, for when those fail verification."""
        entries = {name: tuple(self._entries(orders, name)) for name in orders}
        longer = {
            path: [attributes.read(self.model, path)[old] for old in orders[name]]
            for name, paths in entries.items()
            for path in paths
        }
        stated: dict[str, tuple[Any, Any]] = {}
        guessed = dict(self._counts(orders))
        for solver in self.solvers:
            lengths = {
                join(name, "len"): len(orders.get(name) or self._blocks(name))
                for name in (*self.lists, *orders)
            }
            wanted = Outline({key: n for key, n in lengths.items() if key in solver.original.sizes}, {})
            given = {path: value for path, value in longer.items() if solver.config.covers(path)}
            if not (solution := solver.solve(wanted, given)).wrong_sizes:
                found = solver.consequences(solution, self.numbers)
                stated |= {
                    path: edit for path, edit in found.items() if not any(is_under(path, n) for n in orders)
                }
                guessed = {path: edit for path, edit in guessed.items() if not solver.config.covers(path)}
                longer = {path: value for path, value in longer.items() if path not in given}
        first = DepthEdits(guessed | stated, entries, names.guess_notes([*guessed, *longer]))
        yield first
        # A loop may count to a number of any name.
        for name, order in orders.items():
            for path, value in self.numbers.items():
                if value == len(self._blocks(name)) and path.rpartition(".")[0] == name.rpartition(".")[0]:
                    yield first._replace(attributes=first.attributes | {path: (value, len(order))})

    def _blocks(self, name: str) -> Collection[str]:
        return children_of(self.modules[name])

    def _lists_meant(self, path: str, length: int) -> list[str]:
        """The outermost block lists of that length in the module that has this attribute."""
        while path not in self.modules:
            path = path.rpartition(".")[0]
        found = [name for name in self.lists if len(self._blocks(name)) == length and is_under(name, path)]
        return [name for name in found if not any(other != name and is_under(name, other) for other in found)]

    def _counts(self, orders: Orders) -> Iterator[tuple[str, tuple[int, int]]]:
        """Numbers that are named like a count of blocks. One for several lists follows if they grow alike."""
        for path, old in self.numbers.items():
            if names.BLOCK_COUNT.fullmatch(path.rpartition(".")[2]):
                lengths = {len(orders.get(name, ())) for name in self._lists_meant(path, old)}
                if len(lengths) == 1 and 0 not in lengths:
                    yield path, (old, lengths.pop())

    def _entries(self, orders: Orders, name: str) -> Iterator[str]:
        """The lists, such as `layer_types`, that have an entry for each block of the list `name`."""
        lengths = Counter(len(self._blocks(each)) for each in self.lists)
        for owner in attributes.owners(self.model):
            for key, value in owner.items:
                if names.PER_BLOCK.fullmatch(key) and is_plain_list(value):
                    meant = self._lists_meant(path := join(owner.path, key), len(value))
                    are_depths = all(type(item) is int for item in value) and Counter(value) <= lengths
                    if (
                        meant[:1] == [name]
                        and all(orders.get(n) == orders[name] for n in meant)
                        and not are_depths
                    ):
                        yield path


def is_plain_list(value: Any) -> bool:
    return type(value) in (list, tuple) and not any(isinstance(v, nn.Module | torch.Tensor) for v in value)


def renumber(block: nn.Module, shift: int) -> None:
    """Move the indices, such as the `layer_idx` that picks a block's place in a key-value cache."""
    for module in block.modules():
        for key, value in vars(module).items():
            if type(value) is int and names.BLOCK_INDEX.fullmatch(key):
                vars(module)[key] = value + shift
