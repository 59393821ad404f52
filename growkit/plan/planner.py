"""Decide how far each group grows, and write that down."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from growkit.couple.coupler import couple
from growkit.couple.expressions import Rate, exact
from growkit.couple.groups import ChannelGroup, find_groups
from growkit.couple.holds import MODEL_INPUT, MODEL_OUTPUT, Cause, Hold, advice_for
from growkit.couple.layout import Dim, dims, hold
from growkit.couple.unreached import hold_for_unreached, hold_other_interfaces
from growkit.couple.values import Mixing, Value
from growkit.errors import NothingToGrowError, RequestError, TraceError
from growkit.integrations.detectors import class_layers
from growkit.integrations.libraries import is_built_by_name
from growkit.limits import without_collector
from growkit.plan.detection import with_new_classes
from growkit.plan.fills import Fills
from growkit.plan.interface import open_inputs, open_outputs
from growkit.plan.patterns import matching
from growkit.plan.resizing import Resizing
from growkit.plan.runs import interface_growth, tensor_growth
from growkit.plan.standardised import standardised_weight
from growkit.plan.widening import Widening
from growkit.settings.equations import fix_shared_eps
from growkit.settings.rebuild import Rebuild, configs_in, rebuild
from growkit.settings.widths import WidthSettings
from growkit.trace.graph import Trace

# Arithmetic on sizes can tie them in ratios that only absurd growth satisfies.
_COARSEST = 8


class Planner:
    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        request: Widening,
        *,
        bound: Sequence[Rebuild] = (),
        whole_multiples: bool = False,
    ) -> None:
        """Growth keeps to what the configs that are `bound` can state."""
        self.model, self.trace, self.request, self.whole_multiples = model, trace, request, whole_multiples
        # What the latest plan leaves untrue of the model's settings.
        self.notes: list[str] = []
        self.detector = class_layers(trace.modules) if request.outputs else ([], [])
        adds_outputs = request.outputs > 0 and not self.detector[0]
        self.coupling = couple(trace, open_inputs=request.inputs > 0, open_outputs=adds_outputs)
        self.settings = WidthSettings(model, trace, self.coupling, bound)
        self.coupling.fixed_eps |= self.coupling.numbers.keys() if request.keeps_eps else set()
        self.coupling.is_built_by_name = is_built_by_name(model)
        # The model's own inputs and outputs grow by exactly what was asked.
        self.exact_amounts = (
            open_outputs(model, self.coupling, request.outputs, request.only) if adds_outputs else {}
        )
        self.groups, self.sizes = find_groups(self.coupling)
        self.exact_amounts = {dims(dim)[-1]: amount for dim, amount in self.exact_amounts.items()}
        self.exact_amounts |= open_inputs(self.coupling, request.inputs) if request.inputs else {}
        self.growth: dict[Any, int] = {}
        self._standardised = {
            dim
            for mix in self.coupling.mixes
            if mix.kind is not Mixing.SUM
            for dim in dims(mix.layout)
            if standardised_weight(mix, dim)
        }
        self._hold_for_other_paths(trace)
        self._hold_unread()
        self._select()

    def _hold_for_other_paths(self, trace: Trace) -> None:
        named = matching(self.request.only, (leaf.layer for leaf in self.coupling.leaves.values()))
        chosen = {group.dim for group in self.groups if named.intersection(group.writers)}
        hold_other_interfaces(trace, self.coupling, self.exact_amounts, chosen)
        hold_for_unreached(trace, [group for group in self.groups if group.dim not in self.exact_amounts])

    def _hold_unread(self) -> None:
        read = {dim for mix in self.coupling.mixes for dim in dims(mix.layout)}
        for group in self.groups:
            if not group.dim.hold and group.dim not in read and group.dim not in self.exact_amounts:
                hold(group.dim, Hold(Cause.UNUSED, "no layer reads it"))

    def _select(self) -> None:
        layers = dict.fromkeys(leaf.layer for leaf in self.coupling.leaves.values())
        skipped, chosen = matching(self.request.skip, layers), matching(self.request.only, layers)
        for group in self.groups:
            if not group.dim.hold and skipped.intersection(group.layers):
                hold(group.dim, Hold(Cause.CHOICE, "it touches a skipped layer"))
        self.sizes.solve()
        wanted = [
            group
            for group in self.groups
            if group.dim in self.exact_amounts
            or (self.request.widens_hidden and (not chosen or chosen.intersection(group.writers)))
        ]
        roots = {
            root
            for dim in (*(g.dim for g in wanted), *self.exact_amounts)
            for root in self.sizes.roots_of(dim)
        }
        for group in self.groups:
            for root in self.sizes.roots_of(group.dim).keys() - roots:
                hold(root, Hold(Cause.CHOICE, "it was not chosen"))

    def granularity(self, group: ChannelGroup) -> int:
        """The least number of channels by which the group can grow."""
        roots = self.sizes.roots_of(group.dim)
        return min(
            (int(rate * self._granularities.get(root, 1) * group.unit) for root, rate in roots.items()),
            default=0,
        )

    def _amounts(self) -> dict[Dim, int]:
        self._granularities = self.sizes.granularities()
        led: dict[Dim, list[tuple[ChannelGroup, Rate]]] = defaultdict(list)
        for group in self.groups:
            if len(roots := self.sizes.roots_of(group.dim)) == 1:
                ((root, rate),) = roots.items()
                led[root].append((group, rate))
        amounts = {root: self._amount(root, groups) for root, groups in led.items()}
        for dim, amount in self.exact_amounts.items():
            for root, rate in self.sizes.roots_of(dim).items():
                amounts[root] = int(exact(amount, rate))
        return amounts

    def _wanted(self, group: ChannelGroup) -> int:
        wanted = self.request.wanted(group.width)
        # Standardised weights need two new entries that cancel.
        return max(wanted, 2 * group.unit) if wanted and group.dim in self._standardised else wanted

    def _amount(self, root: Dim, groups: list[tuple[ChannelGroup, Rate]]) -> int:
        least_growth, multiple = self._granularities.get(root, 1), self.request.multiple_of
        if self.whole_multiples:
            least_growth = self._granularities[root] = math.lcm(least_growth, root.size)
        counts = [exact(self._wanted(group), rate * least_growth * group.unit) for group, rate in groups]
        least, most = math.ceil(max(counts)), math.floor(min(counts))
        down = range(most, max(most - multiple, -1), -1)
        for count in down if self.request.rounds_down else range(least, least + multiple):
            if all(
                (group.width + count * least_growth * rate * group.unit) % multiple == 0
                for group, rate in groups
            ):
                return count * least_growth
        if self.request.rounds_down and most < multiple:
            return 0
        first = groups[0][0]
        raise RequestError(
            f"{first.name} is {first.width} wide and grows by multiples of {self.granularity(first)}, "
            f"so it can't become a multiple of {multiple}; skip it or choose another multiple"
        )

    def growth_for(self, request: Widening) -> dict[Any, int]:
        """How each dimension would grow for other amounts, with the holds that are known by now."""
        own, self.request = self.request, request
        try:
            return self.sizes.spread(self._amounts())
        finally:
            self.request = own

    def settle(self, part: Collection[Dim] | None = None, *, may_copy: bool = True) -> Fills:
        """Fix the amounts, holding what has no exact growth. `part` limits the roots that grow."""
        while True:
            self.sizes.solve()
            amounts = {root: n for root, n in self._amounts().items() if part is None or root in part}
            absurd = [root for root in amounts if self._granularities.get(root, 1) > _COARSEST * root.size]
            for root in absurd:
                hold(
                    root,
                    Hold(Cause.FIXED_SIZE, "the model's arithmetic on its size allows no sensible growth"),
                )
            self.amounts, self.growth = amounts, self.sizes.spread(amounts)
            if absurd or self.sizes.repair(self.growth):
                continue
            fills = Fills(self.coupling, self.growth, self.request, may_copy)
            if fix_shared_eps(self.coupling, fills.eps):
                continue
            if not fills.refused:
                return fills
            for dim, why in fills.refused.items():
                hold(dim, why)

    def plan(self, part: Collection[Dim] | None = None) -> Resizing:
        fills = self.settle(part)
        for dim, amount in self.exact_amounts.items():
            if part is None and self.growth.get(dim) != amount:
                reason = dim.hold.reason if dim.hold else "the model's code ties their number to other sizes"
                raise NothingToGrowError(f"can't add {amount} inputs or outputs: {reason}")
        growths = {
            name: tensor_growth(leaf, self.growth, fills) for name, leaf in self.coupling.leaves.items()
        }
        plan = Resizing(
            tensors={name: growth for name, growth in growths.items() if growth},
            attributes=self.settings.edits(self.groups, self.growth, fills.eps),
            seed=self.request.seed,
            inputs=_grown(self.coupling.inputs, self.growth),
            outputs=_grown(self.coupling.outputs, self.growth),
        )
        if part is not None:
            return plan
        layers, counts = self.detector
        sizes = {path: self.coupling.numbers[path] for path in counts}
        plan = with_new_classes(plan, self.model, layers, sizes, self.request.outputs)
        axes = {f"{name}.{a.axis}": a.new_size for name, growth in plan.tensors.items() for a in growth.axes}
        edits, self.notes = self.settings.restate(plan.attributes, axes)
        return replace(plan, attributes=edits)

    def nothing_to_grow(self) -> NothingToGrowError:
        holds = [(group.name, group.dim.hold) for group in self.groups if group.dim.hold]
        hidden = [item for item in holds if item[1] not in (MODEL_INPUT, MODEL_OUTPUT)] or holds
        hidden.sort(key=lambda item: item[1].cause is Cause.CHOICE)
        reasons = "; ".join(f"{name}: {why.reason}" for name, why in hidden[:3])
        more = f"; and {len(hidden) - 3} more" if len(hidden) > 3 else ""
        first = hidden[0][1] if hidden else None
        advice = (
            advice_for(first.cause.name, first.reason)
            if first
            else "it takes a linear or convolutional layer"
        )
        return NothingToGrowError(
            f"nothing can grow ({reasons or 'no layer writes any channels'}{more}); {advice}"
        )


def _grown(values: list[Value], growth: Mapping[Any, int]) -> dict[int, Any]:
    return {index: grown for index, value in enumerate(values) if (grown := interface_growth(value, growth))}


@without_collector()
def first_plan(
    model: nn.Module, trace: Trace, request: Widening, notes: list[str]
) -> tuple[Planner, Resizing]:
    """The plan of the most conservative kind that grows anything."""
    bound = []
    for config in configs_in(trace.modules) if request.native else ():
        try:
            bound += [rebuild(model, config, grows_labels=request.outputs > 0)] if config.binds else []
        except TraceError as error:
            notes.append(str(error))
    if bound:
        with suppress(NothingToGrowError):
            planner = Planner(model, trace, request, bound=bound)
            if (plan := planner.plan()).tensors:
                return planner, plan
        notes.append(f"{bound[0].config.title} can't express any such growth")
    planner = Planner(model, trace, request)
    if (plan := planner.plan()).tensors:
        return planner, plan
    doubler = Planner(model, trace, request, whole_multiples=True)
    if (plan := doubler.plan()).tensors:
        notes.append("these widths are exact only at whole multiples, and nothing else can grow")
        return doubler, plan
    raise planner.nothing_to_grow()
