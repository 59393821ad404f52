"""Decide whether a target can be reached and, if it can't, say what is at fault and what is nearest."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch import nn

from growkit.couple.values import Heads
from growkit.errors import Attempt, UnreachableError, some
from growkit.integrations import targets
from growkit.plan.target_planner import TargetPlanner
from growkit.plan.widening import Widening
from growkit.settings.names import words
from growkit.settings.target import Target
from growkit.torch_private import children_of
from growkit.trace.attributes import walk
from growkit.trace.graph import Trace


def _lengths(model: nn.Module) -> dict[str, int]:
    return {p: len(children_of(m)) for p, m in walk(model) if isinstance(m, nn.Sequential | nn.ModuleList)}


def longer_lists(model: nn.Module, target: Target) -> dict[str, int]:
    """The outermost lists that have more children in the target, each with how many more."""
    own, theirs = _lengths(model), _lengths(target.module)
    longer = {path: theirs[path] - length for path, length in own.items() if theirs.get(path, 0) > length}
    return {path: n for path, n in longer.items() if not any(_lies_in(path, outer) for outer in longer)}


def _lies_in(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def check_layers(model: nn.Module, target: Target) -> None:
    """Refuse a target that has fewer blocks, or tensors that neither widening nor new blocks can give."""
    own, theirs = _lengths(model), _lengths(target.module)
    fields = _changed_fields(model, target)
    if shorter := {path: (n, theirs[path]) for path, n in own.items() if theirs.get(path, n) < n}:
        named = [name for name, pair in fields.items() if set(_pairs(*pair)) & set(shorter.values())]
        falls = [f"{path} has {old} blocks, and {new} in the target" for path, (old, new) in shorter.items()]
        raise UnreachableError(
            f"growth removes no blocks: {some(falls, 3)}"
            + f". The nearest shape keeps {', '.join(f'{n}={fields[n][0]}' for n in named)}" * bool(named)
        )
    shapes, wanted = model.state_dict(), target.module.state_dict()
    new_blocks = tuple(
        f"{path}.{name}.".lstrip(".")
        for path, length in own.items()
        for name in (list(children_of(target.module.get_submodule(path)))[length:] if path in theirs else ())
    )
    problems = {
        "the source has no": [
            name for name in wanted if name not in shapes and not name.startswith(new_blocks)
        ],
        "the target has no": [name for name in shapes if name not in wanted],
        "the target has other axes in": [
            name
            for name, t in shapes.items()
            if name in wanted and getattr(t, "ndim", 0) != getattr(wanted[name], "ndim", 0)
        ],
    }
    if listed := [f"{what} {some(names, 2)}" for what, names in problems.items() if names]:
        switches = [
            f"{n} is {old!r}, not {new!r}" for n, (old, new) in fields.items() if isinstance(new, bool | str)
        ]
        raise UnreachableError(
            f"the target is made of other layers than the source: {'; '.join(listed)}"
            + f". In the source, {some(switches)}" * bool(switches)
        )


def _changed_fields(model: Any, target: Target) -> dict[str, tuple[Any, Any]]:
    own = targets.fields_of(model.config) if target.fields else {}
    return {name: (own[name], value) for name, value in (target.fields or {}).items()}


def _pairs(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The old and new integers of a field, which may be a list."""
    is_list = isinstance(old, list | tuple) and isinstance(new, list | tuple)
    pairs = zip(old, new, strict=False) if is_list else [(old, new)]
    return [(a, b) for a, b in pairs if type(a) is type(b) is int]


def _attempts(model: Any, trace: Trace, target: Target, request: Widening) -> Iterator[TargetPlanner]:
    """Planners from the least liberty to the most."""
    yield (first := TargetPlanner(model, trace, target, request, Heads.OPEN))
    if first.obstacles:
        yield TargetPlanner(model, trace, target, request, Heads.UNGROUPED)
        if request.keeps_eps and target.fields is not None:
            yield TargetPlanner(model, trace, target, replace(request, keeps_eps=False), Heads.OPEN)
    elif target.fields is not None:
        # The old frequencies are not among the target's, so another rotary base has to give them.
        name = first.unmatched_tables[0]
        if fields := targets.stretched_rotary(
            model.config, first.new[name].numel() / first.old[name].numel()
        ):
            yield TargetPlanner(model, trace, target.with_fields(model, fields), request, Heads.OPEN)


def planner_for(model: nn.Module, trace: Trace, target: Target, request: Widening) -> TargetPlanner:
    """Return a planner that reaches the target's widths. Raises UnreachableError if none does."""
    failed = []
    for planner in _attempts(model, trace, target, request):
        if planner.succeeds:
            return planner
        failed.append(planner)
    if tables := (planner := failed[0]).unmatched_tables:
        raise UnreachableError(
            f"{some(tables)} is computed from the sizes, and the target's lacks the source's values"
            + (
                ", or none at all; build the target on a real device"
                if planner.new[tables[0]].is_meta
                else ""
            )
        )
    raise UnreachableError(_refusal(model, trace, planner))


def _refusal(model: nn.Module, trace: Trace, planner: TargetPlanner) -> str:
    causes: dict[Any, str] = {}
    for name, layout, size, why in planner.obstacles:
        causes.setdefault(
            (layout.size, size, why.cause), f"{name} goes from {layout.size} to {size}, and {why.reason}"
        )
    faults = list(causes.values())
    text = f"the target can't be reached{' exactly' * planner.request.is_exact}: {'; '.join(faults[:3])}"
    mended = {pair: sizes for pair, sizes in planner.moves(planner.nearest).items() if sizes != {pair[1]}}
    fields = _changed_fields(model, planner.target)
    if nearest := _nearest_fields(model, trace, planner, mended):
        wrong = [f"{name} ({fields[name][0]} -> {fields[name][1]})" for name in nearest]
        stated = ", ".join(f"{name}={value}" for name, value in nearest.items())
        text += f". At fault: {', '.join(wrong)}. The nearest shape that can be reached has {stated}"
    else:
        named = [name for name, pair in fields.items() if mended.keys() & _pairs(*pair)]
        sizes = {(new, max(sizes - {new})) for (old, new), sizes in mended.items() if old != new}
        widths = [f"{size} in place of {new}" for new, size in sorted(sizes, reverse=True)]
        text += f". At fault: {', '.join(named)}" * bool(named) + f". Nearest are sizes of {some(widths, 6)}"
    is_forced = any(
        why.cause.name != "NO_FILL" and "shrink" not in why.reason for *_, why in planner.obstacles
    )
    return text + '. init="random" takes the inexact way' * (planner.request.is_exact and not is_forced)


def _nearest_fields(
    model: nn.Module, trace: Trace, planner: TargetPlanner, mended: dict[tuple[int, int], set[int]]
) -> dict[str, Any]:
    """The fewest changes to the target's config with which planning succeeds, if there are any."""

    fields = _changed_fields(model, planner.target)
    # A number of heads that grew in step with a width may have to follow that to its nearest size.
    factors = {
        Fraction(new, old): Fraction(max(sizes), old) for (old, new), sizes in mended.items() if new > old
    }
    followers = {
        (old, new): {math.ceil(old * factors[Fraction(new, old)])}
        for name, pair in fields.items()
        for old, new in _pairs(*pair)
        if words(name) & {"head", "heads"}
        and "dim" not in words(name)
        and old
        and Fraction(new, old) in factors
    }
    for choose, known in ((min, mended), (max, mended), (max, followers | mended)):
        values = {}
        for name, (old, new) in fields.items():
            sizes = [choose(known.get(pair, {pair[1]})) for pair in _pairs(old, new)]
            values[name] = new if not sizes else sizes if isinstance(new, list | tuple) else sizes[0]
        changes = {
            name: new for name, new in values.items() if _pairs(new, new) != _pairs(*[fields[name][1]] * 2)
        }
        with Attempt("planning for the nearest shape"):
            nearest = planner.target.with_fields(model, changes) if changes else None
            if nearest and any(each.succeeds for each in _attempts(model, trace, nearest, planner.request)):
                return changes
    return {}
