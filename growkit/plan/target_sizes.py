"""Solve for the size that each dimension of a traced model has in a target."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from growkit.couple.expressions import Expressions
from growkit.couple.holds import Cause
from growkit.couple.layout import Dim, Layout
from growkit.couple.values import Coupling
from growkit.trace.sizes import Attribute

Shapes = Mapping[str, Sequence[int]]


class Solution(NamedTuple):
    # By how much each dimension and attribute changes. It may be negative.
    growth: dict[Any, int]
    # The tensor axes that can't get the target's size, as their tensor's name and their layout.
    misfits: list[tuple[str, Layout, int]]


def solve_sizes(coupling: Coupling, shapes: Shapes, numbers: Mapping[str, Any]) -> Solution:
    """Find the growth that gives the tensors these `shapes`, if size attributes get these `numbers`.

    The shapes alone don't say how a width divides into heads. The attributes that the code reshapes by do.
    """
    expressions = Expressions(coupling)
    axes = [
        (name, layout, shapes[name][axis])
        for name, leaf in coupling.leaves.items()
        if len(shapes.get(name, ())) == len(leaf.axes)
        for axis, layout in enumerate(leaf.axes)
    ]
    # A constant that the code derives from a width may change: it is compensated afterwards.
    stated = [(each.left, each.right) for each in coupling.equations if each.why.cause is not Cause.CONSTANT]
    growth: dict[Any, int] = {}
    equations = []
    for sides in dict.fromkeys([*((layout, size) for _, layout, size in axes), *stated]):
        variables = expressions.variables(*sides)
        if free := list(dict.fromkeys(v for v in variables if isinstance(v, Dim) and not v.hold)):
            equations.append((sides, free))
            for attribute in (v for v in variables if isinstance(v, Attribute)):
                old = coupling.numbers[attribute.path]
                if type(new := numbers.get(attribute.path)) is int and type(old) is int:
                    growth[attribute] = new - old
    _propagate(expressions, equations, growth)
    misfits = [axis for axis in axes if expressions.value(axis[1], growth) != axis[2]]
    return Solution({variable: amount for variable, amount in growth.items() if amount}, misfits)


def _propagate(
    expressions: Expressions, equations: list[tuple[Any, list[Dim]]], growth: dict[Any, int]
) -> None:
    """Solve each equation once it has one unknown left. Where none has, the innermost keeps its size."""
    uses = defaultdict(list)
    for equation in equations:
        for dim in equation[1]:
            uses[dim].append(equation)
    waiting, undecided = deque(equations), deque(equations)
    while undecided:
        while waiting:
            sides, free = waiting.popleft()
            if len(unknown := [dim for dim in free if dim not in growth]) == 1 and (
                (amount := _root(expressions, sides, unknown[0], growth)) is not None
            ):
                growth[unknown[0]] = amount
                waiting += uses[unknown[0]]
        if unknown := [dim for dim in undecided[0][1] if dim not in growth]:
            growth[unknown[-1]] = 0
            waiting += uses[unknown[-1]]
        else:
            undecided.popleft()


def _root(expressions: Expressions, sides: Any, dim: Dim, growth: dict[Any, int]) -> int | None:
    """The growth of `dim` that makes both sides equal. None if it cancels out, or no size does it."""

    def gap(amount: int) -> Any:
        growth[dim] = amount
        left, right = (expressions.value(side, growth) for side in sides)
        del growth[dim]
        return left - right

    # Over a long stride, a floor division has the slope of a division.
    stride = 720 * dim.size
    if not (slope := (gap(stride) - gap(0)) / stride):
        return None
    amount = round(-gap(0) / slope)
    return amount if dim.size + amount > 0 and not gap(amount) else None
