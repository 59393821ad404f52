"""Find the values of a config from which the constructor builds a model of given shapes."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from growkit.errors import Attempt
from growkit.integrations.configs import Config
from growkit.settings.names import BLOCK_COUNT, name_of, words
from growkit.settings.rebuild import Rebuild, rebuild
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.sizes import plain
from growkit.trace.tensors import named_tensors

# Of the sizes that are still wrong, so many of the commonest suggest new values for the fields.
_SUGGESTIONS = 8
# Among the attributes of a rebuild: the config's numbers that went into the values of tensors.
CONSTANTS = "<constants>"
# For each path, the old value and the new.
Edits = dict[str, tuple[Any, Any]]


class Outline(NamedTuple):
    """A model without its weights."""

    # The axes of its tensors, as in `fc.weight.0`, and the lengths of its lists, as in `blocks.len`.
    sizes: dict[str, int]
    attributes: dict[str, Any]


def outline_of(module: nn.Module, path: str = "") -> Outline:
    sizes = {
        f"{name}.{axis}": n for name, t in named_tensors(module).items() for axis, n in enumerate(t.shape)
    }
    for name, part in attributes.walk(module):
        if isinstance(part, nn.Sequential | nn.ModuleList):
            sizes[join(name, "len")] = len(children_of(part))
    parts = sizes, attributes.numbers(module)
    return Outline(*({join(path, key): plain(value) for key, value in part.items()} for part in parts))


class Solution(NamedTuple):
    """New values of a config's fields, what they build, and in how many sizes and attributes that is off."""

    changes: dict[str, Any]
    built: Rebuild | None
    outline: Outline
    wrong_sizes: float
    wrong_attributes: float

    @property
    def is_exact(self) -> bool:
        return not self.wrong_sizes and not self.wrong_attributes

    def rank(self) -> tuple[float, float, int]:
        return self.wrong_sizes, self.wrong_attributes, len(self.changes)


class Solver:
    """Tries values for a config's fields by rebuilding. Raises TraceError if it builds nothing as it is."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model, self.config, self.built = model, config, rebuild(model, config)
        self.original = self._outline(self.built)
        self._tried: dict[str, tuple[Rebuild | None, Outline]] = {"[]": (self.built, self.original)}

    def _outline(self, built: Rebuild) -> Outline:
        outline = outline_of(built.module, self.config.path)
        outline.attributes[CONSTANTS] = tuple(map(plain, built.constants))
        return outline

    def solve(self, wanted: Outline, given: Mapping[str, Any] = {}) -> Solution:
        """The fewest changes, besides those `given`, that bring a rebuild nearest to `wanted`."""
        fields = {
            path: old
            for path, old in self.built.fields.items()
            if not given.keys() & {path, path.rpartition(".")[0]}
        }
        moves = [
            *_moves(self.original.sizes, wanted.sizes),
            *_moves(self.original.attributes, wanted.attributes),
        ]
        matches = [(path, name, new) for path in fields for name, old, new in moves if old == fields[path]]
        # A width and its number of heads can only change together, so all fields move at first.
        by_name = {path: new for path, name, new in reversed(matches) if _is_called(path, name)}
        by_value = {path: new for path, _, new in reversed(matches)} | by_name
        best = min(
            (self._try({**given, **start}, wanted) for start in ({}, by_name, by_value)), key=Solution.rank
        )
        for field, old in [*fields.items()] * 2:
            values = [old]
            if not best.is_exact:
                values += [new for path, _, new in matches if path == field]
                values += _in_proportion(field, best.changes.get(field, old), best.outline, wanted)
            tried = [self._try(best.changes | {field: value}, wanted) for value in dict.fromkeys(values)]
            best = min(best, *tried, key=Solution.rank)
        return best

    def _try(self, changes: dict[str, Any], wanted: Outline) -> Solution:
        changes = {path: new for path, new in changes.items() if self.built.fields.get(path) != new}
        if (key := repr(sorted(changes.items()))) not in self._tried:
            self._tried[key] = None, self.original
            with Attempt("building with other settings"):
                built = rebuild(self.model, self.config, changes)
                self._tried[key] = built, self._outline(built)
        found, outline = self._tried[key]
        if found is None:
            return Solution(changes, None, outline, math.inf, math.inf)
        wrong = (
            sum(not _same(own.get(key), v) for key, v in part.items())
            for own, part in zip(outline, wanted, strict=True)
        )
        return Solution(changes, found, outline, *wrong)

    def consequences(self, solution: Solution, numbers: Mapping[str, Any]) -> Edits:
        """The changed fields, and the model's `numbers` that the constructor now sets otherwise."""
        before, after = self.original.attributes, solution.outline.attributes
        new = {
            path: after[path] for path, old in numbers.items() if path in after and before.get(path) == old
        }
        new |= solution.changes
        return {path: (old, new[path]) for path, old in numbers.items() if new.get(path, old) != old}


def solve_arguments(
    model: nn.Module, build: Callable[[dict[str, Any]], nn.Module], given: dict[str, Any]
) -> dict[str, Any]:
    """The changes to the arguments `given` that bring `build(changes)` nearest to the model."""

    def changed(arguments: Namespace) -> dict[str, Any]:
        return {name: value for name, value in vars(arguments).items() if value != given[name]}

    holder: Any = nn.Module()
    holder.arguments = Namespace(
        **{name: v for name, v in given.items() if isinstance(v, int | float | list | tuple)}
    )
    solver = Solver(holder, Config("", "arguments", lambda arguments: build(changed(arguments))))
    for path, value in solver.solve(outline_of(model)).changes.items():
        attributes.write(holder, path, value)
    return changed(holder.arguments)


def _is_called(field: str, name: str) -> bool:
    return name == name_of(field) or (name == "len" and bool(BLOCK_COUNT.fullmatch(name_of(field))))


def _same(one: Any, other: Any) -> bool:
    return one == other or (isinstance(one, float) and isinstance(other, float) and math.isclose(one, other))


def _moves(have: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Each distinct name, value and wanted value among the entries that differ, the commonest first."""
    moves = Counter(
        (name_of(key), have[key], new) for key, new in wanted.items() if have.get(key, new) != new
    )
    return [move for move, _ in moves.most_common()]


def _in_proportion(field: str, value: Any, outline: Outline, wanted: Outline) -> Iterator[Any]:
    """Values that would mend a wrong size if that is a multiple of the field, or the field plus one."""
    for _, have, want in _moves(outline.sizes, wanted.sizes)[:_SUGGESTIONS] if value else ():
        if have and words(field) & {"ratio", "ratios"}:
            # Constructors round the product down.
            yield from (value * want / have, value * (want + 0.25) / have)
        elif have and isinstance(value, int) and not have % value and not value * want % have:
            yield value * want // have
        if isinstance(value, int) and have == value + 1:
            yield want - 1
