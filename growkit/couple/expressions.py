"""Size expressions: their value after growth, and their slope before it."""

import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from growkit.couple.layout import Concat, Dim, Product, resolve
from growkit.couple.values import Coupling
from growkit.trace.sizes import Arithmetic, Attribute, AxisOf

Variable = Dim | Attribute
Rate = Fraction | int
# How fast an expression changes with each variable.
Slope = dict[Variable, Rate]


def exact(top: Rate, bottom: Rate) -> Rate:
    """A quotient; an int where that is possible, since fractions are slow."""
    return top // bottom if top % bottom == 0 else Fraction(top) / bottom


def add_scaled(total: Slope, other: Slope, factor: Rate) -> Slope:
    for variable, rate in other.items():
        if updated := total.get(variable, 0) + rate * factor:
            total[variable] = updated
        else:
            total.pop(variable, None)
    return total


class Expressions:
    """Works on layouts and on the origins of traced numbers alike."""

    def __init__(self, coupling: Coupling) -> None:
        self.coupling = coupling

    def _open(self, expression: Any) -> Any:
        if isinstance(expression, AxisOf):
            expression = self.coupling.values[expression.node].axes[expression.axis]
        return resolve(expression) if isinstance(expression, Dim) else expression

    def value(self, expression: Any, growth: Mapping[Any, int]) -> Any:
        expression = self._open(expression)
        if isinstance(expression, Dim):
            return expression.size + growth.get(expression, 0)
        if isinstance(expression, Attribute):
            return self.coupling.numbers[expression.path] + growth.get(expression, 0)
        if isinstance(expression, Concat | Product):
            sizes = [self.value(item, growth) for item in expression.items]
            return sum(sizes) if isinstance(expression, Concat) else math.prod(sizes)
        if isinstance(expression, Arithmetic):
            return expression.apply(self.value(expression.left, growth), self.value(expression.right, growth))
        return expression

    def parts(self, *expressions: Any) -> list[Any]:
        found = []
        for expression in expressions:
            found.append(part := self._open(expression))
            if inner := part[1:] if isinstance(part, Arithmetic) else getattr(part, "items", ()):
                found += self.parts(*inner)
        return found

    def variables(self, *expressions: Any) -> list[Variable]:
        return [part for part in self.parts(*expressions) if isinstance(part, (Dim, Attribute))]

    def slope(self, expression: Any) -> Slope:
        """Floor division counts as division, and a remainder as constant; the result is checked later."""
        expression = self._open(expression)
        if isinstance(expression, Dim):
            return {} if expression.hold else {expression: 1}
        if isinstance(expression, Attribute):
            return {expression: 1} if isinstance(self.coupling.numbers[expression.path], int) else {}
        total: Slope = {}
        if isinstance(expression, Concat | Product):
            for item in expression.items:
                factor = 1 if isinstance(expression, Concat) else expression.size // max(item.size, 1)
                add_scaled(total, self.slope(item), factor)
        elif isinstance(expression, Arithmetic):
            left, right = self.slope(expression.left), self.slope(expression.right)
            if left or right:
                a, b = (Fraction(self.value(side, {})) for side in (expression.left, expression.right))
                by_left, by_right = _partial_derivatives(expression.apply, a, b)
                add_scaled(add_scaled(total, left, by_left), right, by_right)
        return total


def _partial_derivatives(apply: Any, a: Fraction, b: Fraction) -> tuple[Fraction | int, Fraction | int]:
    if apply is operator.add:
        return 1, 1
    if apply is operator.sub:
        return 1, -1
    if apply is operator.mul:
        return b, a
    if apply in (operator.truediv, operator.floordiv):
        return 1 / b, -a / b**2
    if apply is operator.pow and a > 0:
        return b * Fraction(a ** (b - 1)), Fraction(a**b * math.log(a))
    return 0, 0
