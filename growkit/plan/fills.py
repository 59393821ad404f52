"""Choose new entries so that the model's result stays and the new channels can learn.

Wherever channels are combined, the new ones have to drop out: before a sum, one factor is zero; before a
LayerNorm they carry the mean; before an RMSNorm, zero. Everything that no such demand reaches is random.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from growkit.couple.expressions import Expressions
from growkit.couple.holds import WHOLE_MULTIPLES, Cause, Hold, place
from growkit.couple.layout import Dim, dims
from growkit.couple.values import Centred, Coupling, Heads, Leaf, Mix, Mixing, Port, Role, Value
from growkit.plan.demands import Demands, carriers
from growkit.plan.rescale import Gain, Rescaling
from growkit.plan.resizing import DRAWN, Fill
from growkit.plan.standardised import copied_span, standardised_weight
from growkit.plan.stream_scale import writer_scales
from growkit.plan.widening import Widening
from growkit.trace.sizes import origin_of, plain

_PARAMETER_FILLS = {
    Role.DENSE: Fill.RANDOM,
    Role.TABLE: Fill.NOISE,
    Role.BIAS: Fill.ZERO,
    Role.SHIFT: Fill.ZERO,
    Role.SCALE: Fill.TYPICAL,
    Role.UNIT: Fill.ONE,
}
_BUFFER_FILLS = {Role.BIAS: Fill.ZERO, Role.UNIT: Fill.ONE}
_FIXED_EPS = "has an eps that is a literal or that no config states"
_NEVER_LEARNS = "needs zeros from which new channels would never learn"


@contextmanager
def _deep_recursion(values: int) -> Iterator[None]:
    """A demand walks back along a whole residual stream."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, min(8 * values, 12_000)))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Fills:
    def __init__(
        self, coupling: Coupling, growth: Mapping[Any, int], request: Widening, may_copy: bool
    ) -> None:
        self.coupling, self.growth, self.request, self.may_copy = coupling, growth, request, may_copy
        self.demands = Demands()
        self.rescaling = Rescaling(self.demands, request.protect)
        # The new eps values, by path.
        self.eps: dict[str, float] = {}
        self._fixed_eps = {*request.protect, *coupling.fixed_eps}
        # The dimensions that have no exact fill.
        self.refused: dict[Dim, Hold] = {}
        # For a dimension whose new channels are copies of just its last few, how many those are.
        self.spans: dict[Dim, int] = {}
        self.corrections: dict[Leaf, int] = {}
        # For each stream whose norms keep their eps, the factors of the weights that write it.
        self._scales: dict[Dim, dict[Leaf, Gain]] = {}
        # Further factors on old values, which the caller may set.
        self.extra_gains: list[Mapping[Leaf, Gain]] = []
        # Sizes of heads whose new entries are zero in the queries and in the keys alike.
        self.dead_scores: set[Dim] = set()
        scores = {score for score, _ in coupling.scores} if coupling.heads is not Heads.WHOLE else set()
        self._score_sums = [mix for mix in coupling.mixes if mix.result in scores]
        self._head_sizes = {dim for mix in self._score_sums for dim in dims(mix.layout)}
        self._copied: dict[Dim, bool] = {}
        self._is_zero: dict[tuple[Port, Dim], bool] = {}
        if request.is_exact:
            with _deep_recursion(len(coupling.all_values)):
                self._solve()

    def of(self, leaf: Leaf, axis: int, dim: Dim) -> Fill:
        fill = self._exact_fill(leaf, axis, dim)
        if self.request.init == "zero" and fill in DRAWN:
            return Fill.ZERO
        return (
            Fill.RANDOM
            if self.request.init == "random" and leaf.trainable and leaf.role is Role.BIAS
            else fill
        )

    def _exact_fill(self, leaf: Leaf, axis: int, dim: Dim) -> Fill:
        if demanded := self.demands.fills.get((leaf, axis, dim)):
            return demanded[0]
        table, default = (_PARAMETER_FILLS, Fill.MEAN) if leaf.trainable else (_BUFFER_FILLS, Fill.COPY)
        return table.get(leaf.role or Role.OTHER, default)

    def _solve(self) -> None:
        sums: dict[Dim, list[Mix]] = defaultdict(list)
        statistics: dict[Dim, list[Mix]] = defaultdict(list)
        for mix in self.coupling.mixes:
            for dim in dict.fromkeys(dims(mix.layout)):
                if dim in self.growth:
                    (sums if mix.kind is Mixing.SUM else statistics)[dim].append(mix)
        for dim, mixes in statistics.items():
            if not self.demands.attempt(partial(self._keep_standardised, dim, mixes, sums[dim])):
                self._keep_statistics(dim, mixes)
        for output in self.coupling.outputs:
            for axis, layout in enumerate(output.axes):
                for dim in dims(layout):
                    if dim in self.growth and not self._is_spectral(dim):
                        # A logit that is the mean of the old ones never wins, so predictions stay.
                        self.demands.mean(Port(output, axis), dim)
        self.demands.failed.clear()
        for dim, mixes in sums.items():
            if dim not in self.refused:
                self._keep_sums(dim, mixes)
        for mix in self._score_sums:
            self.dead_scores |= {
                dim for dim in dims(mix.layout) if dim in sums and not self._is_alive(mix, dim)
            }
        for dim, mixes in sums.items():
            is_open = mixes and dim not in self.refused and dim not in self.dead_scores
            if is_open and not any([self._is_alive(mix, dim) for mix in mixes]):  # noqa: C419
                self._refuse(dim, mixes[0], _NEVER_LEARNS)
        silenced: dict[Dim, list[Port]] = defaultdict(list)
        for port, dim in self.demands.zeros():
            silenced[dim].append(port)
        for dim, mixes in statistics.items():
            if dim not in self.refused and not self._zeros_get_gradient(
                silenced[dim], mixes + sums[dim], dim
            ):
                self._refuse(dim, mixes[0], _NEVER_LEARNS)
        for score, where in self.coupling.scores:
            self._check_score(score, where, statistics.keys())
        for (leaf, _, dim), (fill, _) in self.demands.fills.items():
            if leaf.name in self.coupling.spectral and fill is not Fill.ZERO:
                why = f"the spectral norm of {leaf.layer} would change with the new entries that it needs"
                self.refused.setdefault(dim, Hold(Cause.NO_FILL, why))

    def _is_spectral(self, dim: Dim) -> bool:
        leaves = (self.coupling.leaves[name] for name in self.coupling.spectral & self.coupling.leaves.keys())
        return any(dim in dims(axis) for leaf in leaves for axis in leaf.axes)

    def _check_score(self, score: Value, where: str, normed: Collection[Dim]) -> None:
        """Refuse new heads whose queries and keys both start at zero, since neither would get gradient."""
        assert score.flow is not None
        for axis, layout in enumerate(score.axes):
            for dim in (dim for dim in dims(layout) if dim in normed):
                ports = [
                    one for factor in score.flow.terms[0] for one in carriers(Port(score, axis), dim, factor)
                ]
                zeros = [port for port in ports if self._starts_at_zero(port, dim)]
                if len(zeros) > 1 and not any(self._add_offset(port, dim) for port in zeros):
                    self.refused.setdefault(dim, Hold(Cause.NO_FILL, f"{where} {_NEVER_LEARNS}"))

    def _zeros_get_gradient(self, silenced: list[Port], mixes: list[Mix], dim: Dim) -> bool:
        """The two halves of one weight can't be told apart, so zeroing one factor may zero both."""
        reached = {port for mix in mixes for port in mix.ports} if silenced else set()
        waiting = list(reached)
        while waiting:
            port = waiting.pop()
            for term in port.value.flow.terms if port.value.flow else ():
                inner = {one for factor in term for one in carriers(port, dim, factor)}
                zeros = {one for one in inner if len(inner) == 1 or self._starts_at_zero(one, dim)}
                if len({one.value for one in zeros}) == 1:
                    waiting += zeros - reached
                    reached |= zeros
        weights = {port.value.leaf for port in silenced if port.value.flow is None}
        return all(
            leaf and leaf.role is not Role.DENSE for leaf in weights - {port.value.leaf for port in reached}
        )

    def _refuse(self, dim: Dim, mix: Mix, text: str) -> None:
        self.refused[dim] = Hold(Cause.NO_FILL, f"{mix.where} {text}")

    def _keep_standardised(self, dim: Dim, statistics: list[Mix], sums: list[Mix]) -> bool:
        """New columns of a standardised weight can't be zero. They cancel, over copies of one channel."""
        weights = {mix: leaf for mix in statistics if (leaf := standardised_weight(mix, dim))}
        if len(weights) < len(statistics) or not (span := copied_span(dim.size, self.growth[dim])):
            return False
        readers = [mix for mix in sums if any(port.value.leaf in weights.values() for port in mix.ports)]
        inputs = [port for mix in readers for port in mix.ports if port.value.leaf not in weights.values()]
        if not (
            all(
                self.demands.record(self.demands.fills, (w, 1, dim), (Fill.STANDARD, None))
                for w in weights.values()
            )
            and all(self.demands.copy(port, dim) for port in inputs)
        ):
            return False
        self.spans[dim] = span
        self.corrections.update({leaf: mix.correction for mix, leaf in weights.items() if mix.correction})
        sums[:] = [mix for mix in sums if mix not in readers]
        return True

    def _keep_statistics(self, dim: Dim, mixes: list[Mix]) -> None:
        """Fill the new channels so that every norm and mean across them gives what it gave."""
        demands, failures = self.demands, []

        def neutral(may_scale: bool) -> bool:
            known = len(self.rescaling.needs)
            for mix in mixes:
                if not self._neutral(mix, dim):
                    failures.append((mix, _why_not_neutral(demands.obstacle)))
                    return False
            needs = dict(list(self.rescaling.needs.items())[known:])
            return self._meet_eps(dim, mixes, needs, may_scale)

        def copied() -> bool:
            return all(demands.copy(mix.ports[0], dim) for mix in mixes) and demands.record(
                self._copied, dim, True
            )

        ways: list[Callable[[], bool]] = [partial(neutral, may_scale=True)]
        if is_whole := self.may_copy and all(map(self._is_whole_multiple, mixes)):
            # Under a norm of queries and keys, neutral entries would be zero in both.
            prefers_copies = self.request.init == "split" or dim in self._head_sizes
            ways[:0] = [copied] if prefers_copies else [partial(neutral, may_scale=False), copied]
        if not demands.first_that_works(ways):
            mix, why = failures[0] if failures else (mixes[0], _FIXED_EPS)
            self._refuse(dim, mix, why if is_whole else f"{why}, {WHOLE_MULTIPLES}")

    def _meet_eps(
        self, dim: Dim, mixes: list[Mix], needs: Mapping[Value, tuple[Any, float]], may_scale: bool
    ) -> bool:
        """Change the eps values if a config states them, and else scale the stream so that they can stay.

        If neither can be, an eps that only growkit's own files would store may change: with `native=False`,
        or in a model that those files build by its name.
        """
        paths = [getattr(origin_of(eps), "path", None) for eps, _ in needs.values()]
        may_change = None not in paths and self._fixed_eps.isdisjoint(paths)
        if not (may_change and self.coupling.eps_fields.keys() >= set(paths)) and needs:
            if not may_scale:
                return False
            factors = {value: factor for value, (_, factor) in needs.items()}
            if (gains := writer_scales(mixes, factors, self.request.protect)) is not None:
                return self.demands.record(self._scales, dim, gains)
            may_change &= self.coupling.is_built_by_name or not self.request.native
        return may_change and all(
            self.demands.record(self.eps, path, plain(eps) * factor)
            for path, (eps, factor) in zip(paths, needs.values(), strict=True)
        )

    def gain_of(self, leaf: Leaf) -> Gain:
        """How the old values of a tensor change."""
        gains = [
            table[leaf]
            for table in (self.rescaling.gains, *self._scales.values(), *self.extra_gains)
            if leaf in table
        ]
        factor = math.prod(gain.factor for gain in gains)
        return Gain() if math.isclose(factor, 1) else Gain(factor, gains[0].offset)

    def _neutral(self, mix: Mix, dim: Dim) -> bool:
        """Fill the new channels so that the statistic keeps its value, or changes by a known factor."""
        demands, rescaling, port = self.demands, self.rescaling, mix.ports[0]
        grown = Expressions(self.coupling).value(mix.layout, self.growth)
        share = (mix.layout.size - mix.correction) / (grown - mix.correction)
        demands.obstacle = None
        if mix.kind is Mixing.MEAN:
            return demands.first_that_works(
                [
                    lambda: demands.mean(port, dim),
                    lambda: demands.zero(port, dim) and rescaling.absorb(mix.result, share),
                ]
            )
        if mix.kind is Mixing.EXTREME:
            return demands.mean(port, dim) or demands.attempt(lambda: demands.copy(port, dim))
        if mix.kind is Mixing.VARIANCE:
            return demands.mean(port, dim) and rescaling.absorb(mix.result, share)
        if mix.kind is Mixing.MOMENTS:
            return False
        filled = demands.mean(port, dim) if mix.kind is Mixing.LAYER_NORM else demands.zero(port, dim)
        return (
            filled
            and rescaling.scale_eps(mix.result, mix.eps, share)
            and rescaling.absorb(mix.result, share**-0.5)
        )

    def _is_whole_multiple(self, mix: Mix) -> bool:
        multiple, rest = divmod(Expressions(self.coupling).value(mix.layout, self.growth), mix.layout.size)
        growing = [dim for dim in dims(mix.layout) if dim in self.growth]
        return (
            not rest
            and not mix.correction
            and all(self.growth[dim] == (multiple - 1) * dim.size for dim in growing)
        )

    def _keep_sums(self, dim: Dim, mixes: list[Mix]) -> None:
        demands = self.demands

        def share_copies(mix: Mix, fill: Fill) -> bool:
            weights = [port for port in mix.ports if port.value.static]
            if len(weights) != 1 or len(mix.ports) < 2 or mix.result.static:
                return False
            leaf = weights[0].value.leaf
            if leaf is None or (fill is Fill.SPLIT and leaf.name in self.request.protect):
                return False
            is_plain = weights[0].value.flow is None or not weights[0].value.flow.gates
            others = [port for port in mix.ports if port is not weights[0]]
            return (
                is_plain
                and all(demands.copy(port, dim) for port in others)
                and demands.assign(weights[0], dim, fill)
            )

        if (
            self.request.init == "split"
            and dim not in self.spans
            and demands.attempt(lambda: all(share_copies(m, Fill.SPLIT) for m in mixes))
        ):
            return
        for mix in mixes:
            # Several copies with equal outgoing weights would stay equal for ever.
            many_copies = dim in self._copied and self.growth[dim] > dim.size
            if many_copies and demands.attempt(lambda mix=mix: share_copies(mix, Fill.BALANCED)):  # type: ignore[misc]
                continue
            ports = sorted(
                mix.ports, key=lambda port: (not port.value.static, _is_parameter(port) and mix.result.static)
            )
            if not any(demands.zero(port, dim, for_free=free) for free in (True, False) for port in ports):
                self._refuse(dim, mix, "adds up channels that can't start at zero and still learn")
                return

    def _is_alive(self, mix: Mix, dim: Dim) -> bool:
        """A product of two zeros gives neither a gradient; a bias on the way can mend that."""
        zeros = [port for port in mix.ports if self._starts_at_zero(port, dim)]
        return len(zeros) < 2 or any(self._add_offset(port, dim) for port in zeros if not port.value.static)

    def _starts_at_zero(self, port: Port, dim: Dim) -> bool:
        flow, leaf = port.value.flow, port.value.leaf
        if flow is None:
            return leaf is not None and self._exact_fill(leaf, port.axis, dim) is Fill.ZERO
        if (port, dim) not in self._is_zero:
            self._is_zero[port, dim] = all(self._term_is_zero(port, dim, term) for term in flow.terms)
        return self._is_zero[port, dim]

    def _term_is_zero(self, port: Port, dim: Dim, term: Any) -> bool:
        is_zero = port.value.flow is not None and port.value.flow.side_by_side
        for factor in term:
            for inner in carriers(port, dim, factor):
                is_centred = isinstance(factor, Centred) and self.demands.is_mean(inner, dim)
                if is_zero := is_centred or self._starts_at_zero(inner, dim):
                    return True
        return is_zero

    def _add_offset(self, port: Port, dim: Dim) -> bool:
        flow, leaf = port.value.flow, port.value.leaf
        if flow is None:
            is_offset = leaf is not None and leaf.trainable and leaf.role in (Role.SHIFT, Role.BIAS)
            return is_offset and self.demands.assign(port, dim, Fill.POSITIVE)
        if self.demands.is_zero(port, dim):
            return False
        factors = [factor for term in flow.terms[::-1] for factor in term if not isinstance(factor, Centred)]
        return any(
            self._add_offset(inner, dim) for factor in factors for inner in carriers(port, dim, factor)
        )


def _why_not_neutral(obstacle: Value | None) -> str:
    if obstacle and obstacle.node:
        source = place(obstacle.node.meta.get("operation", "a tensor"), obstacle.node.meta["module"])
        return f"reads channels from {source}"
    return "would change its scale"


def _is_parameter(port: Port) -> bool:
    return port.value.leaf is None or port.value.leaf.trainable
