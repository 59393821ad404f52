"""Find the parameter values that make a residual block return its input."""

from collections.abc import Sequence
from typing import NamedTuple

from growkit.couple.values import Centred, Coupling, Factor, Value
from growkit.trace.sizes import plain

# A constant for each of some parameters, by name.
Constants = dict[str, float]


class Identity(NamedTuple):
    constants: Constants
    # A post-norm block ends in a norm, which these constants would leave without effect on a normed input.
    last_norm: Constants


def identity_of(coupling: Coupling, block: str, source: Value, result: Value) -> Identity | None:
    """None if the block has no path from `source` to `result` that all else could be silenced around."""
    search = _Search(coupling, f"{block}.", source)
    while result.flow and not _is_norm(result) and (inner := _passed_through(result)):
        result = inner
    if not _is_norm(result):
        constants = search.passes(result, is_normed=False)
        return Identity(constants, {}) if constants else None
    inner, last_norm = search.norm(result)
    constants = search.passes(inner, is_normed=True)
    return Identity(constants, last_norm) if constants else None


def branch_of(coupling: Coupling, block: str, source: Value, result: Value) -> Identity | None:
    """For a block whose caller makes the residual sum, as in `x = x + block(x)`."""
    search, waiting = _Search(coupling, f"{block}.", source), [result]
    while waiting:
        branch = waiting.pop()
        for user in branch.users:
            terms = user.flow.terms if user.flow else ()
            streams = [term[0] for term in terms if len(term) == 1 and isinstance(term[0], Value)]
            if len(terms) > 1 and any(not v.static and v.order <= source.order for v in streams):
                return Identity(constants, {}) if (constants := search.zero(branch)) else None
            waiting += [user] * (len(terms) == 1 and not (user.flow and user.flow.summed))
    return None


def _operation(value: Value) -> str:
    return value.node.meta.get("operation", "") if value.node else ""


def _is_norm(value: Value) -> bool:
    return _operation(value) in ("layer_norm", "rms_norm")


def _passed_through(value: Value) -> Value | None:
    """The operand of a view or the like. A ReLU counts, since it changes nothing the second time."""
    flow = value.flow
    if flow is None or flow.summed or (flow.gates and _operation(value) != "relu") or len(flow.terms) != 1:
        return None
    return flow.terms[0][0] if len(flow.terms[0]) == 1 and isinstance(flow.terms[0][0], Value) else None


class _Search:
    def __init__(self, coupling: Coupling, prefix: str, source: Value) -> None:
        self.coupling, self.prefix, self.source = coupling, prefix, source

    def norm(self, value: Value) -> tuple[Value, Constants]:
        """Its input, and the constants that leave it without a gain or a shift."""
        assert value.node is not None
        x, *affine = (self.coupling.values[node] for node in value.node.all_input_nodes)
        return x, {
            vector.leaf.name: neutral
            for vector, neutral in zip(affine, (1.0, 0.0), strict=False)
            if vector.leaf
        }

    def passes(self, value: Value, is_normed: bool) -> Constants | None:
        """Make `value` equal to the block's input. In a post-norm block that is normed, and stays so."""
        if value is self.source:
            return {}
        if value.flow is None or value.order < self.source.order or value.flow.side_by_side:
            return None
        if is_normed and _is_norm(value):
            inner, neutral = self.norm(value)
            return None if (found := self.passes(inner, True)) is None else found | neutral
        if inner_value := _passed_through(value):
            return self.passes(inner_value, is_normed)
        for kept in value.flow.terms if len(value.flow.terms) > 1 and not value.flow.gates else ():
            found = self.passes(kept[0], is_normed) if len(kept) == 1 and isinstance(kept[0], Value) else None
            others = [
                self._silence(term) for term in value.flow.terms if term is not kept and found is not None
            ]
            if found is not None and (silenced := _all(others)) is not None:
                return found | silenced
        return None

    def zero(self, value: Value) -> Constants | None:
        flow, leaf = value.flow, value.leaf
        if flow is None:
            return {leaf.name: 0.0} if leaf and leaf.trainable and leaf.name.startswith(self.prefix) else None
        # Behind a ReLU, a branch that starts at zero would never get a gradient.
        if value.order <= self.source.order or flow.flat_at_zero:
            return None
        numbers = [term[0] for term in flow.terms if len(term) == 1 and isinstance(term[0], int | float)]
        if value.static and numbers and len(flow.terms) == 2 and len(operands := flow.operands()) == 1:
            gain = self.zero(operands[0])  # One that is written as 1 + γ.
            return gain and dict.fromkeys(gain, -float(plain(numbers[0])))
        return _all([self._silence(term) for term in flow.terms])

    def _silence(self, term: Sequence[Factor]) -> Constants | None:
        """One factor is enough: a weight or a gain if there is one, since it is the last to act."""
        if any(isinstance(factor, int | float) and factor == 0 for factor in term):
            return {}
        values = [factor.value if isinstance(factor, Centred) else factor for factor in term]
        options = sorted(
            (value for value in values if isinstance(value, Value)), key=lambda value: not value.static
        )
        return next((found for found in map(self.zero, options) if found is not None), None)


def _all(parts: list[Constants | None]) -> Constants | None:
    return None if None in parts else {name: value for part in parts for name, value in (part or {}).items()}
