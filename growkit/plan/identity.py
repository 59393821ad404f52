"""Find the values that make a residual block return its input."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import nn

from growkit.couple.values import Centred, Coupling, Factor, Value
from growkit.trace.attributes import join
from growkit.trace.sizes import plain

# By name, the number that fills a parameter or a buffer, or that an attribute is set to.
Constants = dict[str, float]


class Identity(NamedTuple):
    constants: Constants
    # A post-norm block ends in a norm, which these constants would leave without effect on a normed input.
    last_norm: Constants


class IdentitySearch:
    """Works backwards from the results of a block's calls, and gathers constants that hold for all calls.

    Args:
        aliases: The name in the block of each of its tensors, by the tensor's first name in the model.
        holds: Says whether a tensor is filled with a number already.
    """

    def __init__(
        self,
        coupling: Coupling,
        modules: dict[str, nn.Module],
        aliases: dict[str, str],
        holds: Callable[[str, float], bool],
    ) -> None:
        self.coupling, self.modules, self.aliases, self.holds = coupling, modules, aliases, holds
        self.found = Identity({}, {})
        # The inputs of the call that may come back, and the order of its last input.
        self.sources: Collection[Value] = ()
        self.start = 0
        self.zeros: dict[Value, Constants | None] = {}

    def add_call(self, inputs: Sequence[Value], results: Sequence[Value], caller_may_sum: bool) -> None:
        """Add what makes each result of one call its input, or nothing where the caller adds it to that."""
        self.start, self.zeros = max(value.order for value in inputs), {}
        has_stream = False
        for result in results:
            self.sources = [value for value in inputs if value.shape == result.shape]
            identity = self._returning_input(result) if self.sources else None
            if not identity and caller_may_sum and (self.sources or has_stream):
                identity = self._adding_nothing(result, results, has_stream)
            if identity:
                has_stream = True
                self.found.constants.update(identity.constants)
                self.found.last_norm.update(identity.last_norm)

    def _returning_input(self, result: Value) -> Identity | None:
        """None if no way leads from an input to `result` that all else could be silenced around."""
        scales: Constants = {}
        while result not in self.sources and not _is_norm(result) and (step := self._unscaled(result)):
            result, scales = step[0], scales | step[1]
        inner, last_norm = self._norm(result) if _is_norm(result) else (result, {})
        constants = self._passes(inner, is_normed=_is_norm(result))
        return Identity(constants | scales, last_norm) if constants else None

    def _adding_nothing(self, result: Value, results: Sequence[Value], has_stream: bool) -> Identity | None:
        """For a sum that the caller makes, as in `x = x + block(x)`, or one of the blocks' skip outputs."""
        waiting = [result]
        while waiting:
            branch = waiting.pop()
            for user in branch.users:
                terms = user.flow.terms if user.flow else ()
                others = [term[0] for term in terms if len(term) == 1 and isinstance(term[0], Value)]
                streams = (v for v in others if v is not branch and not v.static)
                if len(terms) > 1 and any(
                    has_stream or v.order <= self.start or v in results for v in streams
                ):
                    return Identity(constants, {}) if (constants := self._zero(branch)) else None
                waiting += [user] * (len(terms) == 1 and not (user.flow and user.flow.summed))
        return None

    def _own(self, value: Value) -> str | None:
        """The name of the block's tensor that this is."""
        return self.aliases.get(value.leaf.name) if value.leaf and value.static else None

    def _norm(self, value: Value) -> tuple[Value, Constants]:
        """Return a norm's input, and the constants that leave it without a gain or a shift."""
        assert value.node is not None
        x, *affine = (self.coupling.values[node] for node in value.node.all_input_nodes)
        named = zip(map(self._own, affine), (1.0, 0.0), strict=False)
        return x, {name: neutral for name, neutral in named if name}

    def _unscaled(self, value: Value) -> tuple[Value, Constants] | None:
        """Return the operand of a view or of a scaling, with the constants that make the scale one.

        A ReLU counts as a view, since it changes nothing the second time.
        """
        flow = value.flow
        if flow is None or flow.summed or len(flow.terms) != 1:
            return None
        operation = _operation(value)
        factors = [*flow.terms[0], *(flow.gates if operation != "relu" else ())]
        streams = [factor for factor in factors if isinstance(factor, Value) and not factor.static]
        scales = [
            isinstance(factor, Value) and self._own(factor) for factor in factors if factor not in streams
        ]
        if len(streams) != 1 or streams[0] not in flow.terms[0] or not all(scales):
            return None
        if operation not in ("mul", "div"):
            return None if scales else (streams[0], {})
        return streams[0], dict.fromkeys(map(str, scales or self._scaling_attributes(value)), 1.0)

    def _scaling_attributes(self, value: Value) -> list[str]:
        """The attribute that holds the plain number by which a product scales, if there is just one."""
        assert value.node is not None
        path = value.node.meta["module"]
        numbers = [plain(arg) for arg in value.node.args if isinstance(arg, float) and arg != 1]
        names = [
            key for key, item in vars(self.modules[path]).items() if type(item) is float and item in numbers
        ]
        return [join(path, names[0])] if len(names) == 1 else []

    def _passes(self, value: Value, is_normed: bool) -> Constants | None:
        """Make `value` equal to the block's input. In a post-norm block that is normed, and stays so."""
        if value in self.sources:
            return {}
        if value.flow is None or value.order < self.start or value.flow.side_by_side:
            return None
        if is_normed and _is_norm(value):
            inner, neutral = self._norm(value)
            return _all([self._passes(inner, True), neutral])
        if step := self._unscaled(value):
            return _all([self._passes(step[0], is_normed), step[1]])
        for kept in value.flow.terms if len(value.flow.terms) > 1 and not value.flow.gates else ():
            is_single = len(kept) == 1 and isinstance(kept[0], Value)
            if is_single and (found := self._passes(kept[0], is_normed)) is not None:
                others = (self._silence(term) for term in value.flow.terms if term is not kept)
                if (silenced := _all([found, *others])) is not None:
                    return silenced
        return None

    def _zero(self, value: Value) -> Constants | None:
        """Make `value` zero, by parameters that still get a gradient there."""
        if value not in self.zeros:
            self.zeros[value] = self._find_zero(value)
        return self.zeros[value]

    def _find_zero(self, value: Value) -> Constants | None:
        flow = value.flow
        if flow is None:
            return {name: 0.0} if value.leaf and value.leaf.trainable and (name := self._own(value)) else None
        # Behind a ReLU, a branch that starts at zero would never get a gradient.
        if value.order <= self.start or flow.flat_at_zero:
            return None
        numbers = [term[0] for term in flow.terms if len(term) == 1 and isinstance(term[0], int | float)]
        if value.static and numbers and len(flow.terms) == 2 and len(operands := flow.operands()) == 1:
            gain = self._zero(operands[0])  # One that is written as 1 + γ.
            return gain and dict.fromkeys(gain, -float(plain(numbers[0])))
        return _all([self._silence(term) for term in flow.terms])

    def _silence(self, term: Sequence[Factor]) -> Constants | None:
        """Make a product zero through one factor: a weight or a gain if there is one, since it acts last.

        A factor that is zero anyway comes first, since neither of two zero factors gets a gradient.
        """
        if any(isinstance(factor, int | float) and factor == 0 for factor in term):
            return {}
        values = [factor.value if isinstance(factor, Centred) else factor for factor in term]
        factors = sorted((v for v in values if isinstance(v, Value)), key=lambda value: not value.static)
        options = [found for found in map(self._zero, factors) if found is not None]
        settled = (option for option in options if len(options) > 1 and self._is_settled(option))
        return next(settled, options[0] if options else None)

    def _is_settled(self, constants: Constants) -> bool:
        """Whether another call has chosen some of these constants, or the weights have all of them."""
        is_chosen = not self.found.constants.keys().isdisjoint(constants)
        return is_chosen or all(self.holds(name, value) for name, value in constants.items())


def _operation(value: Value) -> str:
    return value.node.meta.get("operation", "") if value.node else ""


def _is_norm(value: Value) -> bool:
    return _operation(value) in ("layer_norm", "rms_norm")


def _all(parts: list[Constants | None]) -> Constants | None:
    return None if None in parts else {name: value for part in parts for name, value in (part or {}).items()}
