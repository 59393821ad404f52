"""Plan the widening that gives a model the tensors of a target."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from growkit.couple.coupler import couple
from growkit.couple.expressions import Expressions
from growkit.couple.groups import written_groups
from growkit.couple.holds import MODEL_OUTPUT, Cause, Hold
from growkit.couple.layout import Dim, Layout, dims, hold, hold_of
from growkit.couple.unreached import hold_for_unreached, hold_other_interfaces
from growkit.couple.values import Heads, Leaf, Role
from growkit.errors import Attempt
from growkit.plan.fills import Fills
from growkit.plan.rescale import Gain
from growkit.plan.resizing import AxisGrowth, Fill, Resizing, Run, TensorGrowth
from growkit.plan.runs import Placement, has_parts, interface_growth, tensor_growth
from growkit.plan.stream_scale import writer_scales
from growkit.plan.target_sizes import solve_sizes
from growkit.plan.widening import Widening
from growkit.settings.equations import fix_shared_eps, tie_to_config
from growkit.settings.rebuild import configs_in, rebuild
from growkit.settings.target import Target, adopted
from growkit.trace import attributes
from growkit.trace.graph import Trace
from growkit.trace.sizes import origin_of, plain
from growkit.trace.tensors import named_tensors

# The values of a table that the constructor computes are stored with the plan.
_LARGEST_TABLE = 2**20
_DEAD_SCORES = Hold(Cause.NO_FILL, "new entries of both queries and keys would be zero, and never learn")
_SHRINKS = Hold(Cause.FIXED_SIZE, "a part of that would shrink")


class TargetPlanner:
    """Works out how far each dimension grows, and what stands in the way: see `obstacles`.

    `heads` says how much of attention's inner structure may change.
    """

    def __init__(
        self, model: nn.Module, trace: Trace, target: Target, request: Widening, heads: Heads
    ) -> None:
        self.model, self.trace, self.target, self.request = model, trace, target, request
        self.old, self.new = named_tensors(model), named_tensors(target.module)
        self.numbers = attributes.numbers(target.module)
        self.coupling = coupling = couple(trace, open_outputs=True, heads=heads)
        self.value = Expressions(coupling).value
        self._hold_interfaces()
        self._find_eps_fields()
        shapes = {name: tensor.shape for name, tensor in self.new.items()}
        self.growth, misfits = solve_sizes(coupling, shapes, self.numbers)
        # For each axis that can't have the target's size: a tensor that has it, that size, and the cause.
        self.obstacles = [(name, layout, size, _why_fixed(layout)) for name, layout, size in misfits]
        shrinking = [dim for dim, amount in self.growth.items() if isinstance(dim, Dim) and amount < 0]
        refused = dict.fromkeys(shrinking, _SHRINKS) if request.is_exact else {}
        self.strided: set[Dim] = set()
        # The sizes that are nearest to the target's, and can be reached.
        self.nearest = {
            variable: amount for variable, amount in self.growth.items() if variable not in refused
        }
        self.fills = self._fills(dict(self.nearest))
        for dim in self.fills.refused:
            self.nearest[dim] = math.ceil(self.growth[dim] / dim.size) * dim.size
        for dim, why in (refused | self.fills.refused).items():
            self.obstacles += self._axes_with([dim], why)[:1]
        self.unmatched_tables = [] if self.obstacles else self._place_by_tables()

    def _fills(self, growth: Mapping[Any, int]) -> Fills:
        fills = Fills(self.coupling, growth, self.request, may_copy=True)
        if fix_shared_eps(self.coupling, fills.eps):
            return self._fills(growth)
        axes = [leaf.axes[axis] for leaf in self.coupling.leaves.values() for axis in leaf.written_axes]
        for dim in fills.dead_scores:
            if not any(has_parts(layout, dim) for layout in axes):
                fills.refused.setdefault(dim, _DEAD_SCORES)
        return fills

    def _hold_interfaces(self) -> None:
        """Only a last layer whose weight has more rows in the target adds outputs."""
        coupling = self.coupling
        outputs = {dim for value in coupling.outputs for axis in value.axes for dim in dims(axis)}
        written = {dim for port, _, _ in coupling.writers for dim in dims(port.layout)}
        for dim in outputs - written:
            hold(dim, MODEL_OUTPUT)
        groups = written_groups(coupling)
        hold_other_interfaces(self.trace, coupling, outputs, {group.dim for group in groups})
        hold_for_unreached(self.trace, [group for group in groups if group.dim not in outputs])

    def _find_eps_fields(self) -> None:
        """An eps may change only if a config states it, and for every norm that shares its field."""
        coupling = self.coupling
        if self.target.fields is None or self.request.keeps_eps:
            coupling.fixed_eps |= coupling.numbers.keys()
            return
        for config in configs_in(self.trace.modules):
            with Attempt("finding the config's eps"):
                tie_to_config(rebuild(self.model, config), replace(coupling, equations=[], guards=[]))

    def _axes_with(self, found: Iterable[Dim], why: Hold) -> list[tuple[str, Layout, int, Hold]]:
        chosen = set(found)
        return [
            (name, layout, self.value(layout, self.growth), why)
            for name, leaf in self.coupling.leaves.items()
            for layout in leaf.axes
            if chosen.intersection(dims(layout))
        ]

    def _tables(self) -> list[str]:
        """The buffers that the constructor computes from the sizes, such as rotary frequencies."""
        leaves, stored = self.coupling.leaves, self.model.state_dict().keys()
        return [
            name
            for name, old in self.model.named_buffers()
            if name in self.new
            and (name not in stored or (old.shape != self.new[name].shape and _is_table(leaves.get(name))))
        ]

    def _place_by_tables(self) -> list[str]:
        """Put old entries where the target's tables have their values. Return the tables that lack them."""
        unmatched = []
        for name in self._tables():
            leaf = self.coupling.leaves.get(name)
            if leaf and self.old[name].shape != self.new[name].shape and not self._has_old_values(leaf):
                growing = {dim for axis in leaf.axes for dim in dims(axis) if self.growth.get(dim, 0) > 0}
                self.strided |= {dim for dim in growing if not self.growth[dim] % dim.size}
                unmatched += [] if self._has_old_values(leaf) else [name]
        return unmatched if self.request.is_exact else []

    def _has_old_values(self, leaf: Leaf) -> bool:
        old, new = self.old[leaf.name], self.new[leaf.name]
        growth = tensor_growth(leaf, self.growth, self.fills, Placement(self.strided))
        if new.is_meta or new.numel() > _LARGEST_TABLE or growth is None or new.numel() < old.numel():
            return False
        for axis in growth.axes:
            new = new.index_select(axis.axis, torch.tensor(axis.old_positions(), device=new.device))
        # A model that was cast to 16 bits has rounded its tables.
        return torch.allclose(new.to(old), old, rtol=1e-2, atol=1e-6 * (old.ndim > 1))

    @property
    def succeeds(self) -> bool:
        return not self.obstacles and not self.unmatched_tables

    def moves(self, growth: Mapping[Any, int]) -> dict[tuple[int, int], set[int]]:
        """For the old size and the target's of each axis and dimension, the sizes that `growth` gives."""
        layouts = {axis for value in self.coupling.all_values for axis in value.axes}
        found = defaultdict(set)
        for layout in layouts.union(*map(dims, layouts)):
            if (new := self.value(layout, self.growth)) != layout.size or self.value(layout, growth) != new:
                found[layout.size, new].add(self.value(layout, growth))
        for _, layout, size, _ in self.obstacles:
            found[layout.size, size].add(self.value(layout, growth))
        return found

    def widths(self) -> list[tuple[str, int, int]]:
        """Each width that changes, as the first layer that writes it, its old size and its new."""
        found: dict[frozenset[Dim], tuple[str, int, int]] = {}
        for leaf in self.coupling.leaves.values():
            for layout in (leaf.axes[axis] for axis in leaf.written_axes if leaf.trainable):
                if (new := self.value(layout, self.growth)) != layout.size:
                    is_taken = any(name == leaf.layer for name, *_ in found.values())
                    found.setdefault(
                        frozenset(dims(layout)), (leaf.layer + "#2" * is_taken, layout.size, new)
                    )
        return list(found.values())

    def plan(self, gains: Mapping[Leaf, Gain] = {}) -> Resizing:
        """Write the growth down. `gains` are further factors on old values."""
        coupling, eps = self.coupling, dict(self.fills.eps)
        eps |= {
            coupling.eps_fields[path]: value for path, value in eps.items() if path in coupling.eps_fields
        }
        self.fills.extra_gains = [gains, self._gains_for_target_eps(eps)]
        placement = Placement(self.strided, self.fills.dead_scores)
        growths = {
            name: tensor_growth(leaf, self.growth, self.fills, placement)
            for name, leaf in coupling.leaves.items()
        }
        for name, old in self.old.items():
            if name not in growths and old.shape != self.new.get(name, old).shape:
                growths[name] = _padded(old.shape, self.new[name].shape)
        for name in self._tables():
            old, new = self.old[name], self.new[name]
            is_same = old.shape == new.shape and (new.is_meta or torch.equal(old, new.to(old)))
            # A table of the same size holds a setting of the function, unless it is one scale.
            if not (is_same or new.is_meta or new.numel() > _LARGEST_TABLE or old.numel() == new.numel() > 1):
                growths[name] = replace(
                    growths.get(name) or TensorGrowth(), values=tuple(new.flatten().tolist())
                )
        decided = {key.path for key in self.growth if not isinstance(key, Dim)} | coupling.declared.keys()
        moves = self.moves(self.growth).keys() | {
            pair
            for name, old in self.old.items()
            for pair in zip(old.shape, self.new.get(name, old).shape, strict=False)
        }
        return Resizing(
            tensors={name: growth for name, growth in growths.items() if growth},
            attributes=adopted(
                self.model, self.target, decided, {move for move in moves if move[0] != move[1]}
            )
            | {path: (coupling.numbers[path], value) for path, value in eps.items()},
            seed=self.request.seed,
            outputs={
                index: grown
                for index, value in enumerate(coupling.outputs)
                if (grown := interface_growth(value, self.growth))
            },
        )

    def _gains_for_target_eps(self, eps: dict[str, float]) -> dict[Leaf, Gain]:
        """Scale the inputs of norms whose constructor gives them another eps, and note that one in `eps`."""
        uses = [(mix.result, mix.eps) for mix in self.coupling.mixes]
        uses += [(v, term[0]) for v in self.coupling.all_values if v.flow for term in v.flow.terms if term]
        factors, wanted = {}, {}
        for value, number in uses if self.request.is_exact else ():
            path = getattr(origin_of(number), "path", "") if isinstance(number, float) else ""
            if isinstance(new := self.numbers.get(path), float) and new and new != plain(number):
                factors[value], wanted[path] = plain(number) / new, new
        gains = writer_scales(self.coupling.mixes, factors, self.request.protect) if factors else None
        eps |= wanted if gains else {}
        return gains or {}


def _is_table(leaf: Leaf | None) -> bool:
    """False for a norm's running statistics and for masks of pruning."""
    return leaf is not None and leaf.role not in (Role.BIAS, Role.UNIT)


def _why_fixed(layout: Layout) -> Hold:
    is_free = not any(dim.hold for dim in dims(layout))
    return Hold(Cause.FIXED_SIZE, "the model's code ties it to another width") if is_free else hold_of(layout)


def _padded(old: torch.Size, new: torch.Size) -> TensorGrowth:
    """The growth of a tensor that no path uses: zeros at the end of each axis."""
    sizes = enumerate(zip(old, new, strict=True))
    runs = (
        (axis, Run(min(a, b), max(b - a, 0), min(a, b), Fill.ZERO, max(a - b, 0))) for axis, (a, b) in sizes
    )
    return TensorGrowth(tuple(AxisGrowth(axis, (run,)) for axis, run in runs if run.added or run.dropped))
