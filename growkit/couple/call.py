"""One call of the trace as a rule sees it, with the building blocks that rules share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torch import fx

from growkit.couple import unify as layouts
from growkit.couple.holds import BROADCAST, POSITION, Cause, Hold, place
from growkit.couple.layout import Dim, Layout, dims, fixed, hold, hold_of, is_held
from growkit.couple.values import Coupling, Equation, Factor, Flow, Mix, Mixing, Port, Role, Value
from growkit.trace.sizes import Arithmetic, Attribute, AxisOf, Origin, origin_of, plain


class Unsupported(Exception):
    """Raised by a rule that does not cover this form of its operation."""


def values_in(item: Any) -> list[Value]:
    if isinstance(item, Value):
        return [item]
    found: list[Value] = []
    for part in item.values() if isinstance(item, dict) else item if isinstance(item, (tuple, list)) else ():
        if isinstance(part, Value):
            found.append(part)
        elif isinstance(part, (tuple, list, dict)) and part:
            found += values_in(part)
    return found


class Call:
    def __init__(self, coupling: Coupling, node: fx.Node) -> None:
        self.coupling = coupling
        self.node = node
        meta, value_of = node.meta, coupling.values.__getitem__
        self.name: str = meta["operation"]
        self.module: str = meta["module"]
        self.args: Any = fx.node.map_arg(node.args, value_of)  # type: ignore[arg-type]
        self.kwargs: Any = fx.node.map_arg(kwargs, value_of) if (kwargs := node.kwargs) else kwargs  # type: ignore[arg-type]
        self.results: list[fx.Node] = meta.get("results", [node])
        self._claimed: set[int] = set()

    @property
    def where(self) -> str:
        return place(self.name, self.module)

    # Arguments

    def arg(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        for name in names if self.kwargs else ():
            if name in self.kwargs:
                return self.kwargs[name]
        return default

    @property
    def input(self) -> Value:
        value = self.args[0] if self.args else self.arg(0, "input", "self", "x", "tensor")
        if not isinstance(value, Value):
            raise Unsupported
        return value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return self.results[0].meta["shape"]

    def sizes(self, position: int, *names: str) -> list[Any]:
        """The sizes of the result's axes, as given. One that was read from a tensor can't change."""
        first = self.arg(position, *names)
        items = list(first if isinstance(first, tuple | list) else self.args[position:] or [first])
        if len(items) != len(self.shape) or not all(isinstance(i, (int, Value, Integral)) for i in items):
            raise Unsupported
        return [item if isinstance(item, int) else size for item, size in zip(items, self.shape, strict=True)]

    def axis(self, position: int, *names: str, default: int | None = None, ndim: int | None = None) -> int:
        """An argument that names an axis, counted from the front."""
        axis = self.arg(position, *names, "dim", "axis", default=default)
        ndim = self.input.ndim if ndim is None else ndim
        if not isinstance(axis, int) or not ndim:
            raise Unsupported
        return int(plain(axis) % ndim)

    def listed(self, position: int, *names: str) -> list[Any]:
        """Sizes or axes, given one by one or as a sequence."""
        first = self.arg(position, *names)
        items = list(first if isinstance(first, tuple | list) else self.args[position:] or [first])
        if not all(isinstance(item, int) for item in items):
            raise Unsupported
        return items

    # Sizes

    def because(self, cause: Cause, text: str) -> Hold:
        return Hold(cause, f"{self.where} {text}")

    @property
    def clash(self) -> Hold:
        return self.because(Cause.FIXED_SIZE, "regroups channels in a way that growth would disturb")

    def claim(self, number: Any) -> None:
        """Note that the rule accounts for this argument, so that it need not keep its value."""
        self._claimed.add(id(number))

    def require_size(self, layout: Layout, number: Any) -> None:
        """The argument `number` has to go on being the size of `layout`."""
        self.claim(number)
        if isinstance(number, Value):
            hold(layout, self.because(Cause.FIXED_SIZE, "reads its size from a tensor"))
        elif self.may_change(origin_of(number)) or not is_held(layout):
            why = self.because(Cause.FIXED_SIZE, "is given a fixed size")
            self.coupling.equations.append(Equation(layout, origin_of(number), why))

    def sized(self, number: Any) -> Dim:
        """A new dimension whose size is the argument `number`."""
        origin = origin_of(number)
        if self.may_change(origin):
            dim = Dim(plain(number))
            self.require_size(dim, number)
            return dim
        if isinstance(origin, AxisOf):
            return fixed(plain(number), hold_of(self.coupling.values[origin.node].axes[origin.axis]))
        return fixed(plain(number), self.because(Cause.FIXED_SIZE, "is given a fixed size"))

    def may_change(self, origin: Origin) -> bool:
        if isinstance(origin, AxisOf):
            return not is_held(self.coupling.values[origin.node].axes[origin.axis])
        if isinstance(origin, Arithmetic):
            return self.may_change(origin.left) or self.may_change(origin.right)
        return isinstance(origin, Attribute)

    def pin_unclaimed(self) -> None:
        """Every other number that the call received has to keep its value."""
        for number in self.node.meta["numbers"]:
            if id(number) not in self._claimed and self.may_change(number.origin):
                why = self.because(Cause.CONSTANT, "uses a number derived from this width")
                self.coupling.equations.append(Equation(number.origin, plain(number), why))

    # Layouts

    def unify(self, first: Layout, *others: Layout) -> Layout:
        for other in others:
            if other is not first and not layouts.merge(first, other):
                layouts.unify(first, other, self.clash)
        return first

    def divide(self, layout: Layout, count: Any) -> tuple[Layout, Layout]:
        """The layout as `count` blocks, where `count` is an argument of the call."""
        outer, inner = layouts.divide(layout, plain(count), self.clash)
        self.require_size(outer, count)
        return outer, inner

    def positions(self, axes: Sequence[Layout], sizes: Sequence[int]) -> list[Layout]:
        """Hold `axes`, which the operation slides along, and give the axes that it turns them into."""
        for axis in axes:
            hold(axis, POSITION)
        return [fixed(size) for size in sizes]

    def broadcast(self, *shapes: Sequence[Layout]) -> list[Layout]:
        if len(shapes) == 1:
            return list(shapes[0])
        result = []
        for offset in range(-max(map(len, shapes)), 0):
            column = [shape[offset] for shape in shapes if len(shape) >= -offset]
            if column.count(column[0]) == len(column):
                result.append(column[0])
                continue
            wide = [axis for axis in column if axis.size != 1]
            kept = wide or [axis for axis in column if not is_held(axis)] or column[:1]
            for axis in column:
                if wide and axis.size == 1:
                    hold(axis, BROADCAST)
            result.append(self.unify(*kept))
        return result

    # Values

    def value(self, axes: Sequence[Layout], flow: Flow) -> Value:
        return self.coupling.new_value(axes, flow)

    def rearranged(self, source: Value, axes: Sequence[Layout]) -> Value:
        """The same channels, moved about or combined linearly along other axes."""
        result = self.value(axes, Flow([[source]]))
        result.leaf, result.scale = source.leaf, source.scale
        return result

    def combined(self, flow: Flow) -> Value:
        """An element-wise function of operands that broadcast together."""
        operands = flow.operands()
        result = self.value(self.broadcast(*[operand.axes for operand in operands]), flow)
        if result.static:
            size = math.prod(result.shape)
            whole = [o.leaf for o in operands if o.leaf and math.prod(o.shape) == size]
            result.leaf = next((leaf for leaf in whole if leaf.trainable), None)
        return result

    def sum_of_products(self, *terms: Sequence[Factor]) -> Value:
        for term in terms:
            for factor in term:
                if isinstance(factor, Value) and factor.leaf:
                    give_role(factor, Role.SCALE if len(values_in(term)) > 1 else Role.SHIFT)
        return self.combined(Flow(terms))

    def mix(self, kind: Mixing, port: Port, result: Value, eps: Any = 0.0) -> None:
        if not is_held(port.layout):
            self.coupling.mixes.append(Mix(kind, port.layout, [port], result, self.where, eps))

    def contract(
        self,
        axes: Sequence[Layout],
        operands: Sequence[Value],
        sums: Sequence[tuple[Layout, list[Port]]],
        bias: Port | None = None,
    ) -> Value:
        """The product of the operands, summed over each layout of `sums` at the given ports."""
        summed = [(port.value, port.axis, layout) for layout, ports in sums for port in ports]
        terms = [list(operands), *([[bias.value]] if bias else [])]
        result = self.value(axes, Flow(terms, summed=summed))
        for layout, ports in sums:
            if not is_held(layout):
                self.coupling.mixes.append(Mix(Mixing.SUM, layout, ports, result, self.where))
        if [operand.static for operand in operands].count(False) > 1:
            self.coupling.scores.append((result, self.where))
        for weight in operands:
            if weight.leaf and (weight.leaf.trainable or not result.static):
                self._note_dense(weight, result, {axis for value, axis, _ in summed if value is weight}, bias)
        return result

    def _note_dense(self, weight: Value, result: Value, summed: set[int], bias: Port | None) -> None:
        leaf = weight.leaf
        assert leaf is not None
        if not result.static:
            self.coupling.module_weights.setdefault(self.module, weight.axes)
        elif leaf.role is Role.DENSE:
            return
        leaf.role = Role.DENSE
        for axis, layout in enumerate(weight.axes):
            # Views keep a leaf's own layout objects, so identity tells apart even its tied axes.
            own = leaf.axes.index(layout) if layout in leaf.axes else None
            if own is None and weight.ndim == len(leaf.axes) and leaf.axes[axis].size == layout.size:
                own = axis
            written = result.axes.index(layout) if layout in result.axes else None
            if own is not None and written is not None:
                leaf.written_axes.add(own)
                leaf.fan_in = max(1, math.prod(weight.shape) // max(1, layout.size)) * weight.scale**2
                self.coupling.writers.append((Port(result, written), leaf, own))
            elif own is not None and axis in summed:
                leaf.summed_axes.add(own)
        if bias and bias.value.leaf and bias.value.leaf.role is None:
            bias.value.leaf.role, bias.value.leaf.fan_in = Role.BIAS, leaf.fan_in / weight.scale**2

    def note_computed(self, weight: Value, written: Layout) -> None:
        """A weight made for each sample, by modulating or mixing parameters, writes through those."""
        if weight.leaf or not (channels := {dim for dim in dims(written) if not dim.hold}):
            return
        waiting, seen = [weight], set()
        while waiting:
            value = waiting.pop()
            axes = [axis for axis, layout in enumerate(value.axes) if channels.intersection(dims(layout))]
            if value in seen or not axes:
                continue
            seen.add(value)
            if value.flow:
                waiting += [f for term in value.flow.terms for f in term if isinstance(f, Value)]
            elif (leaf := value.leaf) and leaf.trainable and not leaf.written_axes:
                fan_in = math.prod(weight.shape) // written.size
                if math.prod(value.shape) >= fan_in * value.shape[axes[0]]:
                    leaf.role, leaf.fan_in = Role.DENSE, fan_in
                    leaf.written_axes.add(axes[0])

    def linear(self, x: Value, weight: Value, bias: Value | None) -> Value:
        inner = self.unify(x.axes[-1], weight.axes[-1])
        if bias is not None:
            self.broadcast(weight.axes[:-1], bias.axes)
        sums = [(inner, [Port(x, x.ndim - 1), Port(weight, weight.ndim - 1)])]
        axes = [*x.axes[:-1], *weight.axes[:-1]]
        self.note_computed(weight, weight.axes[0])
        return self.contract(axes, [x, weight], sums, Port(bias, 0) if bias else None)

    def hold_everything(self, why: Hold) -> list[Value]:
        operands = values_in((self.args, self.kwargs))
        for operand in operands:
            for axis in operand.axes:
                hold(axis, why)
        flow = Flow([[1]], operands)
        return [self.value([fixed(size, why) for size in node.meta["shape"]], flow) for node in self.results]


def give_role(value: Any, role: Role) -> None:
    """The first use of a parameter says what it is for."""
    if isinstance(value, Value) and value.leaf and value.leaf.role is None:
        value.leaf.role = role
