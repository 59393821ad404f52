"""The attributes and config fields that change with the widths."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import nn

from growkit.couple.expressions import Expressions
from growkit.couple.groups import ChannelGroup
from growkit.couple.layout import Dim
from growkit.couple.values import Coupling
from growkit.errors import Attempt, some
from growkit.integrations.configs import Config
from growkit.integrations.timm_features import described_places
from growkit.settings.descriptive import NewWidths, first_single
from growkit.settings.equations import keep_adapter_ranks, tie_to_config
from growkit.settings.names import guess_notes
from growkit.settings.rebuild import Rebuild, configs_in
from growkit.settings.solver import CONSTANTS, Edits, Outline, Solver
from growkit.trace.graph import Trace
from growkit.trace.sizes import Attribute


class WidthSettings:
    """Make one before the size equations are solved: it adds those of the configs that are `bound`."""

    def __init__(self, model: nn.Module, trace: Trace, coupling: Coupling, bound: Sequence[Rebuild]) -> None:
        self.model, self.trace, self.coupling, self.bound = model, trace, coupling, bound
        for built in bound:
            tie_to_config(built, coupling)
        keep_adapter_ranks(trace.modules, coupling)
        # Of the latest edits.
        self._guessed: list[str] = []
        self._new_eps: set[str] = set()

    def _read(self) -> set[str]:
        """The attributes that the size equations decide."""
        conditions: list[Any] = [*self.coupling.equations, *self.coupling.guards]
        variables = Expressions(self.coupling).variables
        found = [variables(condition.left, condition.right) for condition in conditions]
        uses = Counter(
            chain(*found, variables(*chain(*(leaf.axes for leaf in self.coupling.leaves.values()))))
        )
        # A tensor that is made and never meets a layer, as in a loop that ran no turn, decides nothing.
        tied = (
            parts
            for parts in found
            if not any(isinstance(p, Dim) and uses[p] == 1 and not p.hold for p in parts)
        )
        return {part.path for part in chain(*tied) if isinstance(part, Attribute)}

    def edits(
        self, groups: Sequence[ChannelGroup], growth: Mapping[Any, int], eps: Mapping[str, float]
    ) -> Edits:
        """The attributes that follow from this growth of the dimensions, and from these new eps values."""
        old, value = self.coupling.numbers, Expressions(self.coupling).value
        new: dict[str, Any] = self._described(NewWidths(self.trace, self.coupling, groups, growth))
        for path, size in self.coupling.declared.items():
            if value(size, {}) == old.get(path):
                new[path] = value(size, growth)
        new |= {key.path: old[key.path] + n for key, n in growth.items() if isinstance(key, Attribute)}
        fields, self._new_eps = self.coupling.eps_fields, set(eps)
        new |= {fields[path]: number for path, number in eps.items() if path in fields}
        return {
            path: (old[path], number) for path, number in (new | dict(eps)).items() if number != old[path]
        }

    def _described(self, widths: NewWidths) -> dict[str, int]:
        """New values of the attributes that no equation reaches. Those of a config that binds reach all."""
        decided, known = self._read() | self.coupling.declared.keys(), described_places(self.trace.modules)
        found, self._guessed = {}, []
        for path, old in self.coupling.numbers.items():
            if (
                isinstance(old, int)
                and path not in decided
                and not any(b.config.covers(path) for b in self.bound)
            ):
                stated = first_single(widths.at(*place, old) for place in known.get(path, ()))
                stated = stated or widths.by_constructor(path, old)
                found[path] = stated or widths.guess(path, old) or old
                self._guessed += [] if stated else [path]
        return found

    def restate(self, edits: Edits, sizes: Mapping[str, int]) -> tuple[Edits, list[str]]:
        """Complete the latest `edits` with the configs that don't bind, and give the report's notes.

        `sizes` are the new sizes of the axes that grow, as in an `Outline`.
        """
        guessed, notes = [path for path in self._guessed if path in edits], []
        for config in configs_in(self.trace.modules):
            own = {axis: size for axis, size in sizes.items() if config.covers(axis)}
            if own and all(built.config.path != config.path for built in self.bound):
                if (stated := self._stated_by(config, edits, own)) is None:
                    notes.append(config.stale_note("the new widths"))
                else:
                    edits, guessed = edits | stated, [path for path in guessed if path not in stated]
        if loose := sorted(self._new_eps - self.coupling.eps_fields.keys()):
            notes.append(f"no state_dict holds the new {some(loose, 2)}; use growkit.save and growkit.load")
        return edits, notes + guess_notes(guessed)

    def _stated_by(self, config: Config, edits: Edits, sizes: dict[str, int]) -> Edits | None:
        """The edits after which a config builds the grown model, if there are any."""
        if config.can_rebuild(self.model):
            with Attempt(f"solving {config.title}"):
                solver, old = Solver(self.model, config), self.coupling.numbers
                before = solver.original.attributes
                # A scale or an eps that the constructor sets has to be the grown model's too.
                floats = {path for path, number in old.items() if isinstance(number, float)}
                needed = self._read() | (floats - solver.built.fields.keys()) | (floats & edits.keys())
                values = {
                    path: edits.get(path, (old[path],))[-1]
                    for path in needed
                    if before.get(path) == old[path]
                }
                wanted = Outline(solver.original.sizes | sizes, values | {CONSTANTS: before[CONSTANTS]})
                if (solution := solver.solve(wanted)).is_exact:
                    return solver.consequences(solution, old)
        return None
