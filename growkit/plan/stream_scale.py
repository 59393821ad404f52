"""Keep a norm exact whose eps can't change, by making its input larger.

New channels shrink the variance by r. If every layer that writes the stream is scaled by 1/√r, the variance
is what it was, and so is its ratio to eps.
"""

import math
from collections.abc import Collection, Sequence

from growkit.couple.values import Centred, Factor, Leaf, Mix, Value


class _NoWay(Exception):
    pass


class _Scales:
    def __init__(self, norms: Collection[Value], protected: Collection[str]) -> None:
        self.norms, self.protected = norms, protected
        self.of: dict[Value, float] = {}
        self.unchecked: list[Value] = []

    def _set(self, value: Value, factor: float) -> None:
        if value.is_output or value in self.norms:
            raise _NoWay
        self.of[value] = factor
        self.unchecked.append(value)

    def _product(self, term: Sequence[Factor]) -> float:
        values = [factor.value if isinstance(factor, Centred) else factor for factor in term]
        return math.prod([self.of.get(value, 1.0) for value in values if isinstance(value, Value)])

    def make(self, value: Value, factor: float) -> None:
        """Work back to the parameters that make `value` so many times what it was."""
        if value not in self.of:
            self._set(value, factor)
            if not value.flow and not (
                value.leaf and value.leaf.trainable and value.leaf.name not in self.protected
            ):
                raise _NoWay
            for term in value.flow.terms if value.flow else ():
                self._make_term(term, factor)

    def _make_term(self, term: Sequence[Factor], factor: float) -> None:
        if not math.isclose(missing := factor / self._product(term), 1):
            free = [part for part in term if isinstance(part, Value) and part not in self.of]
            if not free:
                raise _NoWay
            self.make(max(free, key=lambda part: bool(part.leaf and part.leaf.trainable)), missing)

    def settle_users(self) -> None:
        """Whatever else uses a scaled tensor, such as a tied output layer, has to undo the factor."""
        while self.unchecked:
            value = self.unchecked.pop()
            for user in (user for user in value.users if user not in self.norms):
                assert user.flow is not None
                if value in user.flow.gates:
                    raise _NoWay
                if user not in self.of and len(user.flow.terms) == len(user.flow.terms[0]) == 1:
                    self._set(user, self.of[value])
                for term in user.flow.terms:
                    self._make_term(term, self.of.get(user, 1.0))


def writer_scales(
    norms: Sequence[Mix], factor: float, protected: Collection[str]
) -> dict[Leaf, float] | None:
    """The factors of the parameters that scale the inputs of these norms and nothing else, if any do."""
    scales = _Scales({norm.result for norm in norms}, protected)
    try:
        for norm in norms:
            scales.make(norm.ports[0].value, factor)
        scales.settle_users()
    except _NoWay:
        return None
    return {value.leaf: scale for value, scale in scales.of.items() if value.leaf and not value.flow}
