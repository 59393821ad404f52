"""Undo the change of scale that a wider norm brings.

Channels that add nothing to a sum of squares still count in its mean: over d + n channels it is
r = d / (d + n) times what it was. The factor is followed forward, through eps (which has to scale along),
through the root and the division, until a learned gain takes it up. The same walk serves a norm that is
one call and one that is spelled out in arithmetic.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from growkit.couple.values import Centred, Factor, Leaf, Value
from growkit.plan.demands import Demands, source_leaf
from growkit.trace.sizes import plain


class Gain(NamedTuple):
    """Old values become (value + offset) * factor - offset."""

    factor: float = 1.0
    offset: float = 0.0


class Rescaling:
    """Finds the gains that take up a change of scale, and the factor that each eps on the way needs."""

    def __init__(self, demands: Demands, protected: Collection[str]) -> None:
        self.demands = demands
        self.protected = protected
        self.gains: dict[Leaf, Gain] = {}
        # For each norm, or each sum of a variance and an eps: that eps, and the factor.
        self.needs: dict[Value, tuple[Any, float]] = {}

    def scale_eps(self, user: Value, eps: Any, factor: float) -> bool:
        return not plain(eps) or self.demands.record(self.needs, user, (eps, factor))

    def absorb(self, start: Value, factor: float) -> bool:
        """`start` has become `factor` times what it was; make sure that no output notices."""
        scales = {start: factor}
        waiting = [(start.order, start)]
        seen = {start}
        while waiting:
            _, value = heapq.heappop(waiting)
            scale = factor if value is start else self._scale_of(value, scales)
            if scale is None or (value.is_output and not math.isclose(scale, 1)):
                return False
            if not math.isclose(scale, 1):
                scales[value] = scale
                for user in set(value.users) - seen:
                    seen.add(user)
                    heapq.heappush(waiting, (user.order, user))
        return True

    def _scale_of(self, value: Value, scales: dict[Value, float]) -> float | None:
        flow = value.flow
        assert flow is not None
        gating = math.prod(scales.get(gate, 1.0) for gate in flow.gates)
        if gating != 1 and flow.gate_power is None:
            return None
        gating **= flow.gate_power or 0
        is_sum = len(flow.terms) > 1
        constants = [term[0] for term in flow.terms if is_sum and isinstance(term[0], int | float)]
        found = []
        for term in flow.terms:
            if not (is_sum and isinstance(term[0], int | float)):
                values = [factor.value if isinstance(factor, Centred) else factor for factor in term]
                scale = gating * math.prod(scales.get(factor, 1.0) for factor in values)
                found.append(1.0 if math.isclose(scale, 1) or self._take_up(term, scale) else scale)
        if not all(math.isclose(scale, found[0]) for scale in found):
            return None
        scale = found[0] if found else 1.0
        return scale if scale == 1 or all(self.scale_eps(value, eps, scale) for eps in constants) else None

    def _take_up(self, term: Sequence[Factor], scale: float) -> bool:
        for factor in term:
            leaf, offset = as_gain(factor) if isinstance(factor, Value) and factor.static else (None, 0.0)
            if leaf and leaf.trainable and leaf.name not in self.protected and len(leaf.written_axes) < 2:
                return self.demands.record(self.gains, leaf, Gain(1 / scale, offset))
        # In `weight * x * rsqrt(...)` the gain comes before the root.
        products = [
            f.flow for f in term if isinstance(f, Value) and f.flow and len(f.users) == 1 and not f.is_output
        ]
        return any(
            self._take_up(flow.terms[0], scale)
            for flow in products
            if len(flow.terms) == 1 and not flow.gates and not flow.summed
        )


def as_gain(value: Value) -> tuple[Leaf | None, float]:
    """The parameter γ and the number c, if `value` is γ + c."""
    while value.flow and not value.flow.gates and len(operands := value.flow.operands()) == 1:
        if numbers := [term[0] for term in value.flow.terms if isinstance(term[0], int | float)]:
            return source_leaf(operands[0]), float(plain(numbers[0]))
        value = operands[0]
    return source_leaf(value), 0.0
