"""Keep a norm exact whose eps stays as it is, by making its input larger.

New channels shrink the variance by r, so the norm would need r times its eps. A norm is blind to a common
scale of its variance and its eps. So if every layer that writes its input is scaled by 1/√r, the old eps
is the right one again.
"""

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from growkit.couple.values import Centred, Factor, Leaf, Mix, Mixing, Value
from growkit.plan.rescale import Gain, as_gain


class _Impossible(Exception):
    """No factors on the parameters give the scales that are asked for."""


class _Scales:
    """How many times what it was each value becomes. Those that aren't listed stay."""

    def __init__(self, mixes: Sequence[Mix], with_eps: Collection[Value], protected: Collection[str]) -> None:
        norms = (Mixing.LAYER_NORM, Mixing.RMS_NORM)
        self.norms = {mix.result for mix in mixes if mix.kind in norms and mix.result in with_eps}
        self.variances = {mix.result for mix in mixes if mix.kind is Mixing.VARIANCE}
        self.with_eps, self.protected = with_eps, protected
        self.of: dict[Value, float] = {}
        self.gains: dict[Leaf, Gain] = {}
        self._unchecked: list[tuple[int, Value]] = []

    def _set(self, value: Value, scale: float) -> None:
        if value.is_output or value in self.norms:
            raise _Impossible
        self.of[value] = scale
        for user in set(value.users) - self.norms:
            heapq.heappush(self._unchecked, (user.order, user))

    def _products(self, value: Value) -> list[list[Value]]:
        """The terms of `value`, apart from an eps or a zero. A square lists its base twice."""
        assert value.flow is not None
        terms = [term for term in value.flow.terms if not _is_number(term) or term[0] != 0]
        terms = [term for term in terms if not _is_number(term)] if value in self.with_eps else terms
        is_square = value in self.variances or value.flow.gate_power == 1
        products = [[f.value if isinstance(f, Centred) else f for f in term] for term in terms]
        return [
            [part for part in product if isinstance(part, Value)] * (1 + is_square) for product in products
        ]

    def _gating(self, value: Value) -> float:
        """The scale that `value` gets from its gates, such as a divisor or the argument of a root."""
        flow = value.flow
        assert flow is not None
        scale = self._scale(flow.gates)
        # A mean that is subtracted scales along with its channels.
        is_centring = isinstance(flow.terms[0][0], Centred) and flow.terms[0][0].value not in flow.gates
        if is_centring or value in self.variances or flow.gate_power == 1:
            return 1.0
        if flow.gate_power is None and any(gate in self.of for gate in flow.gates):
            raise _Impossible
        return scale ** (flow.gate_power or 0)

    def _scale(self, factors: Sequence[Value]) -> float:
        return math.prod(self.of.get(factor, 1.0) for factor in factors)

    def require(self, value: Value, scale: float) -> None:
        """Work back to the parameters that make `value` so many times what it was."""
        if value in self.of:
            if not math.isclose(self.of[value], scale):
                raise _Impossible
            return
        self._set(value, scale)
        leaf, offset = as_gain(value) if value.static else (None, 0.0)
        if value.flow and not offset:
            self._balance(value)
        elif leaf and leaf.name not in self.protected:
            self.gains[leaf] = Gain(scale, offset)
        else:
            raise _Impossible

    def _balance(self, value: Value) -> None:
        """Give each term the scale that `value` has to have, through a factor that is still free."""
        assert value.flow is not None
        # `std` is the root of a variance: it has that as its term and as its gate.
        power = (value.flow.gate_power or 0) if value.flow.gate_power != 1 else 0
        for product in self._products(value):
            missing = self.of.get(value, 1.0) / self._scale(product) / self._gating(value)
            if math.isclose(missing, 1):
                continue
            # A buffer is scaled where it is added, as a table of positions is, and never as a mask.
            able = [part for part in product if len(product) == 1 or not part.static or _is_parameter(part)]
            if not (free := [part for part in able if part not in self.of]):
                raise _Impossible
            # A factor that no weight leads to, such as a graph's adjacency matrix, can't be scaled.
            part = next(chain(filter(_is_parameter, free), filter(_has_weights, free), free))
            degree = product.count(part) + power * (part in value.flow.gates)
            self.require(part, missing ** (1 / degree))

    def settle_users(self) -> None:
        """Make whatever else uses a scaled value pass its scale on or undo it."""
        while self._unchecked:
            _, user = heapq.heappop(self._unchecked)
            if user in self.of and user.static and as_gain(user)[1]:
                continue
            first, *others = self._products(user) or [[]]
            # A weight undoes the scale of its input, and an input that of a tied weight.
            can_undo = any(map(_is_parameter, first)) and any(part not in self.of for part in first)
            # A sum with a scaled stream has to scale as a whole.
            fixed = [self._scale(term) for term in (first, *others) if all(part in self.of for part in term)]
            if others and user not in self.of and fixed and not math.isclose(fixed[0], 1):
                self.require(user, fixed[0] * self._gating(user))
            elif user in self.of or others or can_undo:
                self._balance(user)
            elif not math.isclose(scale := self._scale(first) * self._gating(user), 1):
                self._set(user, scale)


def _is_number(term: Sequence[Factor]) -> bool:
    return len(term) == 1 and isinstance(term[0], int | float)


def _is_parameter(value: Value) -> bool:
    leaf = value.leaf or as_gain(value)[0] if value.static else None
    return leaf is not None and leaf.trainable


def _has_weights(value: Value) -> bool:
    """Whether a parameter is among the factors that a value is made of, at any depth."""
    waiting, seen = [value], {value}
    while waiting:
        if _is_parameter(each := waiting.pop()):
            return True
        factors = (factor for term in (each.flow.terms if each.flow else ()) for factor in term)
        parts = (factor.value if isinstance(factor, Centred) else factor for factor in factors)
        waiting += (new := [part for part in parts if isinstance(part, Value) and part not in seen])
        seen.update(new)
    return False


def writer_scales(
    mixes: Sequence[Mix], eps_factors: Mapping[Value, float], protected: Collection[str]
) -> dict[Leaf, Gain] | None:
    """The factors on parameters that have the effect of these factors on eps, if there are any.

    `eps_factors` is keyed by the norms, or by the sums of a variance and an eps where they are spelled out.
    """
    scales = _Scales(mixes, eps_factors.keys(), protected)
    inputs = {mix.result: mix.ports[0].value for mix in mixes}
    try:
        for value, factor in eps_factors.items():
            if value in scales.norms:
                scales.require(inputs[value], factor**-0.5)
            else:
                scales.require(value, 1 / factor)
        scales.settle_users()
    except _Impossible:
        return None
    return scales.gains


class _Compensation(_Scales):
    """Scales for a model in which some operations now multiply by another constant."""

    def __init__(
        self, mixes: Sequence[Mix], ratios: Mapping[Value, float], protected: Collection[str], is_even: bool
    ) -> None:
        super().__init__(mixes, (), protected)
        self.ratios, self.is_even = ratios, is_even

    def _gating(self, value: Value) -> float:
        return super()._gating(value) * self.ratios.get(value, 1.0)

    def _balance(self, value: Value) -> None:
        first, *others = self._products(value)
        if (
            self.is_even
            and not others
            and len(first) == 2
            and not any(p.static or p in self.of for p in first)
        ):
            scale = math.sqrt(self.of.get(value, 1.0) / self._gating(value))
            for part in first if value.flow and value.flow.gate_power != 1 else ():
                self.require(part, scale)
        super()._balance(value)

    def undo(self) -> dict[Leaf, Gain]:
        for value in self.ratios:
            self._balance(value)
        self.settle_users()
        return self.gains


def compensating_scales(
    mixes: Sequence[Mix], ratios: Mapping[Value, float], protected: Collection[str]
) -> dict[Leaf, Gain] | None:
    """The factors on parameters that undo these factors on values, if there are any.

    Queries take up a factor on the scores. If one weight writes the keys too, each takes its root.
    """
    for is_even in (False, True):
        with suppress(_Impossible):
            return _Compensation(mixes, ratios, protected, is_even).undo()
    return None
