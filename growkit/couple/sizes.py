"""Solve the size equations: which dimensions are free, and what follows from each.

Growth has to keep every equation true. Linearised at today's sizes they form a homogeneous system, whose
free variables are the *roots*. The line is exact for sums and for ratios such as `width // heads`, and
`repair` checks the real arithmetic for the amounts that are finally chosen.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple

from growkit.couple.expressions import Expressions, Rate, Slope, Variable, add_scaled, exact
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import Dim, hold
from growkit.couple.values import Coupling
from growkit.trace.sizes import Arithmetic, Attribute


class _Condition(NamedTuple):
    compare: Any
    left: Any
    right: Any
    why: Hold


class SizeSystem:
    def __init__(self, coupling: Coupling, stored: Collection[Dim]) -> None:
        """`stored` are the dimensions of parameters, which make better roots than those of activations."""
        self.expressions = Expressions(coupling)
        self.stored = stored
        self.conditions: list[tuple[_Condition, list[Variable]]] = []
        self.rows: list[tuple[Slope, list[Variable], Hold]] = []
        self.follows: dict[Variable, Slope] = {}
        self._dims: set[Dim] = set()
        self._solved_for: tuple[int, int] | None = None
        conditions = [_Condition(operator.eq, *equation) for equation in coupling.equations]
        for compare, left, right, module in dict.fromkeys(coupling.guards):
            why = Hold(Cause.CONSTANT, f"the code of {module or 'the top module'} depends on this width")
            conditions.append(_Condition(compare, left, right, why))
        found = [self.expressions.variables(each.left, each.right) for each in conditions]
        uses = Counter(chain(*found))
        for condition, variables in zip(conditions, found, strict=True):
            # An attribute that nothing else mentions, as a convolution's `groups` mostly is, stays anyway.
            lone = variables[0] if len(variables) == 1 and uses[variables[0]] == 1 else None
            if not isinstance(lone, Attribute) or lone.path in coupling.declared:
                self._add(condition, variables)
        read = {v.path for _, variables in self.conditions for v in variables if isinstance(v, Attribute)}
        for path, size in coupling.declared.items():
            if path in read and self.expressions.value(size, {}) == coupling.numbers.get(path):
                why = Hold(Cause.FIXED_SIZE, f"the model's code needs {path} to stay as it is")
                self._add(_Condition(operator.eq, Attribute(path), size, why))

    def _add(self, condition: _Condition, variables: list[Variable] | None = None) -> None:
        variables = variables or self.expressions.variables(condition.left, condition.right)
        if all(isinstance(variable, Dim) and variable.hold for variable in variables):
            return
        self.conditions.append((condition, variables))
        if condition.compare is operator.eq:
            slope = self.expressions.slope
            if row := add_scaled(slope(condition.left), slope(condition.right), -1):
                self.rows.append((row, variables, condition.why))
                self._dims.update(variable for variable in row if isinstance(variable, Dim))

    def solve(self) -> None:
        """Express everything by the roots, holding the dimensions that the equations leave no room for."""
        while self._solved_for != self._state():
            self._eliminate()
            self._solved_for = self._state()
            shrinking = [
                root
                for variable, slope in self.follows.items()
                for root, rate in slope.items()
                if isinstance(variable, Dim) and isinstance(root, Dim) and rate < 0
            ]
            for root in shrinking:
                hold(root, Hold(Cause.FIXED_SIZE, "the model's code would shrink another width to make room"))

    def _state(self) -> tuple[int, int]:
        """Rows and holds are only ever added, so their counts tell whether anything has changed."""
        return len(self.rows), sum(dim.hold is not None for dim in self._dims)

    def _eliminate(self) -> None:
        self.follows = {}
        blames: dict[Variable, Hold] = {}
        mentions: dict[Variable, list[Variable]] = defaultdict(list)

        def settle(variable: Variable, slope: Slope, why: Hold) -> None:
            self.follows[variable] = slope
            for other in (variable, *mentions.pop(variable, ())):
                theirs = self.follows[other]
                add_scaled(theirs, slope, theirs.pop(variable, 0))
                if not _is_inherited(blames.get(other)):
                    blames[other] = why
                for root in slope:
                    mentions[root].append(other)
                if not theirs and isinstance(other, Dim) and not other.hold:
                    hold(other, blames[other])

        for row, variables, why in self.rows:
            reduced: Slope = {}
            for variable, rate in row.items():
                if not (isinstance(variable, Dim) and variable.hold):
                    add_scaled(reduced, self.follows.get(variable, {variable: 1}), rate)
            if not reduced:
                continue
            why = _blame(variables, blames, why)
            pivot = self._pivot(reduced)
            if pivot is None:
                for variable in reduced:
                    settle(variable, {}, why)
            else:
                rate = reduced.pop(pivot)
                settle(pivot, add_scaled({}, reduced, exact(-1, rate)), why)

    def _pivot(self, row: Slope) -> Variable | None:
        """The variable to solve for, or None if only zero growth satisfies the row."""
        variables = list(row)[::-1]
        if attributes := [variable for variable in variables if isinstance(variable, Attribute)]:
            # In `self.width // self.paths` it is the width that follows.
            return max(attributes, key=lambda attribute: self.expressions.value(attribute, {}))
        sides = [[v for v in variables if row[v] > 0], [v for v in variables if row[v] < 0]]
        if not all(sides):
            return None
        return min(sides, key=lambda side: (len(side), side[0] in self.stored))[0]

    def roots_of(self, variable: Variable) -> dict[Dim, Rate]:
        if isinstance(variable, Dim) and variable.hold:
            return {}
        slope = self.follows.get(variable, {variable: 1})
        return {root: rate for root, rate in slope.items() if isinstance(root, Dim)}

    def granularities(self) -> dict[Dim, int]:
        """The least growth of each root that leaves all its followers whole numbers; 1 if not listed."""
        least: dict[Dim, int] = {}
        for variable in self.follows:
            for root, rate in self.roots_of(variable).items():
                least[root] = math.lcm(least.get(root, 1), rate.denominator)
        return least

    def spread(self, amounts: Mapping[Dim, int]) -> dict[Any, int]:
        """The growth of every dimension and attribute, from that of the roots."""
        growth: dict[Any, int] = dict(amounts)
        for variable in self.follows:
            growth[variable] = int(
                sum(r * amounts.get(root, 0) for root, r in self.roots_of(variable).items())
            )
        return {variable: amount for variable, amount in growth.items() if amount}

    def repair(self, growth: Mapping[Any, int]) -> bool:
        """Tighten the system if this growth breaks a condition, and say whether it did."""
        broken = [
            (condition, variables)
            for condition, variables in self.conditions
            if any(variable in growth for variable in variables) and not self._is_met(condition, growth)
        ]
        if any([self._keep_divisible(condition, growth) for condition, _ in broken]):  # noqa: C419
            return True
        for condition, variables in broken:
            for variable in variables:
                for root in self.roots_of(variable) if variable in growth else ():
                    hold(root, condition.why)
        return bool(broken)

    def _is_met(self, condition: _Condition, growth: Mapping[Any, int]) -> bool:
        left, right = (self.expressions.value(side, growth) for side in (condition.left, condition.right))
        return (
            math.isclose(left, right) if condition.compare is operator.eq else condition.compare(left, right)
        )

    def _keep_divisible(self, condition: _Condition, growth: Mapping[Any, int]) -> bool:
        value = self.expressions.value
        for part in self.expressions.parts(condition.left):
            if (
                isinstance(part, Arithmetic)
                and part.apply is operator.mod
                and value(part, {}) == 0 != value(part, growth)
            ):
                quotient = value(part.left, {}) // value(part.right, {})
                # If the divisor grows too, only a constant quotient keeps the equation linear.
                times = quotient if value(part.right, growth) != value(part.right, {}) else Dim(quotient)
                rows = len(self.rows)
                multiple = Arithmetic(operator.mul, part.right, times)  # type: ignore[arg-type]
                self._add(_Condition(operator.eq, part.left, multiple, condition.why))
                return len(self.rows) > rows
        return False


_TIED = "its size is tied to a width that is held: "


def _is_inherited(why: Hold | None) -> bool:
    return why is not None and why.reason.startswith(_TIED)


def _blame(variables: list[Variable], blames: Mapping[Variable, Hold], own: Hold) -> Hold:
    """If a held width takes part in an equation, that is why the others can't grow."""
    for variable in variables:
        why = variable.hold if isinstance(variable, Dim) else blames.get(variable)
        if why and (_is_inherited(why) or (why.cause is Cause.CONSTANT and not isinstance(variable, Dim))):
            return why
        if why and isinstance(variable, Dim) and not why.is_incidental:
            return Hold(why.cause, _TIED + why.reason)
    return own
