"""Widen to a number of parameters, in widths that hardware and quantisation formats like."""

from contextlib import suppress
from dataclasses import replace
from math import prod

from torch import nn

from growkit.couple.expressions import Expressions
from growkit.errors import RequestError
from growkit.integrations.servers import MULTIPLES, lost_splits
from growkit.integrations.transformers import has_config
from growkit.limits import MAX_AMOUNT
from growkit.plan.planner import Planner, first_plan
from growkit.plan.resizing import Resizing
from growkit.plan.widening import Widening
from growkit.trace.graph import Trace
from growkit.trace.sizes import Attribute
from growkit.trace.tensors import count_parameters

_LIKED = (256, 64, 32, 8)
# A rounder size is taken if it gets this near the total, and has this share of the gain of the nearest size.
_NEAR, _GAIN = 0.9, 0.7


def plan_for(model: nn.Module, trace: Trace, request: Widening, notes: list[str]) -> tuple[Planner, Resizing]:
    if request.parameters is None:
        return first_plan(model, trace, request, notes)
    target, before = request.parameters, count_parameters(model)
    if target <= before:
        raise RequestError(
            f"the model has {before:,} parameters already, and parameters is the new total; "
            "ask for more than that"
        )
    # Not a whole multiple, at which more would grow than at any other ratio.
    planner, _ = first_plan(model, trace, replace(request, parameters=None, ratio=1.1), [])
    sizer = _Sizer(planner, before, target)
    multiples = [
        m
        for m in _LIKED
        if request.multiple_of == 1 and has_config(model) and not any(w % m for w in sizer.widths)
    ]
    options = [sizer.largest(multiple) for multiple in (*multiples, request.multiple_of)]
    if (finest := options[-1][0]) == before:
        least = sizer.total(replace(planner.request, ratio=1 + 1e-6, rounds_down=False))
        raise RequestError(f"no even widening fits in {target:,} parameters; one of {least:,} does")
    enough = min(finest, max(_NEAR * target, before + _GAIN * (finest - before)))
    chosen = next(option for total, option in options if total >= enough)
    while True:
        attempt: list[str] = []
        planner, plan = first_plan(model, trace, chosen, attempt)
        if _Sizer(planner, before, target).total(chosen) <= target:
            notes += attempt
            return planner, plan
        chosen = replace(chosen, ratio=1 + 0.97 * ((chosen.ratio or 1) - 1))


class _Sizer:
    def __init__(self, planner: Planner, before: int, target: int) -> None:
        self.planner, self.before, self.target = planner, before, target
        self.leaves = [leaf for leaf in planner.coupling.leaves.values() if leaf.trainable]
        self.widths = [
            group.width
            for group in planner.groups
            if not group.dim.hold and group.dim not in planner.exact_amounts
        ]

    def total(self, request: Widening) -> int:
        value, growth = Expressions(self.planner.coupling).value, self.planner.growth_for(request)
        gains = (
            prod(value(axis, growth) for axis in leaf.axes) - prod(axis.size for axis in leaf.axes)
            for leaf in self.leaves
        )
        return self.before + sum(gains)

    def largest(self, multiple: int) -> tuple[int, Widening]:
        """By bisection on the ratio. Widths are rounded down, so that coarse groups wait for their turn."""
        base = replace(self.planner.request, multiple_of=multiple, rounds_down=True)
        low, high = 1 + 1e-9, 2.0
        while self.total(replace(base, ratio=high)) <= self.target:
            if 2 * high * max(self.widths) > MAX_AMOUNT:
                raise RequestError(f"{self.target:,} parameters need widths past the limit of {MAX_AMOUNT:,}")
            low, high = high, 2 * high
        while (high - low) * max(self.widths) > 0.25:
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self.total(replace(base, ratio=middle)) <= self.target else (low, middle)
            )
        return self.total(chosen := replace(base, ratio=low)), chosen


def alignment_notes(model: nn.Module, planner: Planner) -> list[str]:
    """Name the fast paths that a model loses, if it has a config and so is likely to be served."""
    if not has_config(model):
        return []
    grown = [g for g in planner.groups if g.dim in planner.growth and g.dim not in planner.exact_amounts]
    widths = [(group.width, group.width + planner.growth[group.dim] * group.unit) for group in grown]
    lost = {
        m: min(news) for m in MULTIPLES if (news := [new for old, new in widths if new % m and not old % m])
    }
    notes = [
        f"a width of {lost[m]} is no longer a multiple of {m}, which {MULTIPLES[m]}"
        for m in _ends(list(lost))
    ]
    for number, multiple in enumerate(_ends(list(lost))):
        with suppress(RequestError):
            growth = planner.growth_for(replace(planner.request, multiple_of=multiple, rounds_down=False))
            nearest = sorted({group.width + growth.get(group.dim, 0) * group.unit for group in grown})
            notes[number] += f"; --multiple-of {multiple} gives {', '.join(map(str, nearest[:4]))}"
    old = planner.coupling.numbers
    edits = {
        key.path: (old[key.path], old[key.path] + n)
        for key, n in planner.growth.items()
        if isinstance(key, Attribute)
    }
    return [*notes, *lost_splits(edits)]


def _ends(multiples: list[int]) -> list[int]:
    """The least and the greatest."""
    return sorted({*multiples[:1], *multiples[-1:]})
