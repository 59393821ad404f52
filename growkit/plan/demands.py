"""Work back from "the new channels here must be zero" (or the mean, or copies) to the fills that do it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from growkit.couple.layout import Dim, Layout, contains, factors
from growkit.couple.values import Centred, Factor, Flow, Leaf, Port, Role, Value
from growkit.plan.resizing import Fill

Slot = tuple[Leaf, int, Dim]
_ZERO = Fill.ZERO


def source_leaf(value: Value) -> Leaf | None:
    """The parameter or buffer of which `value` is a mere view."""
    while value.flow is not None:
        operands = value.flow.operands()
        if value.flow.gates or len(value.flow.terms) != 1 or len(operands) != 1:
            return None
        value = operands[0]
    return value.leaf


def carriers(port: Port, dim: Dim, factor: Factor) -> list[Port]:
    """The axes of an operand from which `port` has its entries of `dim`."""
    operand = factor.value if isinstance(factor, Centred) else factor
    if not isinstance(operand, Value) or port.value.flow is None:
        return []
    axes = [axis for axis, layout in enumerate(operand.axes) if contains(layout, dim)]
    for value, summed, layout in port.value.flow.summed:
        if value is operand and summed in axes and contains(layout, dim):
            axes = [axis for axis in axes if axis != summed]
    if len(axes) == 1:
        return [Port(operand, axes[0])]
    if len(axes) > 1:
        # A square weight on a residual stream has the dimension twice.
        own = [axis for axis, layout in enumerate(port.value.axes) if contains(layout, dim)]
        same = [axis for axis in axes if operand.axes[axis] is port.layout]
        axes = same if len(same) == 1 else [axes[own.index(port.axis)]] if len(own) == len(axes) else axes
    return [Port(operand, axis) for axis in axes]


class Demands:
    """The fills assigned so far. An `attempt` that fails leaves no assignment behind."""

    def __init__(self) -> None:
        self.fills: dict[Slot, tuple[Fill, Leaf | None]] = {}
        self.met: dict[Any, bool] = {}
        self.failed: set[Any] = set()
        # The operation at which the latest demand came to grief.
        self.obstacle: Value | None = None
        self._trail: list[tuple[dict[Any, Any], Any]] = []

    def attempt(self, action: Callable[[], bool]) -> bool:
        mark = len(self._trail)
        return action() or self._undo(mark)

    def _undo(self, mark: int) -> bool:
        while len(self._trail) > mark:
            table, key = self._trail.pop()
            del table[key]
        return False

    def record(self, table: dict[Any, Any], key: Any, value: Any) -> bool:
        """Set an entry that is undone if the attempt fails. False if it already has another value."""
        if key not in table:
            table[key] = value
            self._trail.append((table, key))
        return bool(table[key] == value)

    def assign(self, port: Port, dim: Dim, fill: Fill, scale: Leaf | None = None) -> bool:
        """Fill the parameter behind `port`, which has to be a view or a masked form of one."""
        value = port.value
        if value.leaf is None:
            return False
        if value.flow is None:
            return self.record(self.fills, (value.leaf, port.axis, dim), (fill, scale))
        views = [
            f for term in value.flow.terms for f in term if isinstance(f, Value) and f.leaf is value.leaf
        ]
        ports = [inner for factor in views for inner in carriers(port, dim, factor)]
        return bool(ports) and all(self.assign(inner, dim, fill, scale) for inner in ports)

    def _once(self, key: Any, port: Port, action: Callable[..., bool], *args: Any) -> bool:
        if key in self.met or key in self.failed:
            return key in self.met
        # Recorded first, so that a recurrence which comes back here takes the demand as met.
        mark, self.met[key] = len(self._trail), True
        self._trail.append((self.met, key))
        if action(*args) or self._undo(mark):
            self.obstacle = None
            return True
        self.failed.add(key)
        self.obstacle = self.obstacle or (port.value if port.value.node else None)
        return False

    def zero(self, port: Port, dim: Dim, *, for_free: bool = False) -> bool:
        """`for_free` accepts only zeros that are there anyway, and silences no weight for it."""
        key = (_ZERO, port, dim, for_free)
        return self.is_zero(port, dim) or self._once(key, port, self._zero, port, dim, for_free)

    def is_zero(self, port: Port, dim: Dim) -> bool:
        return (_ZERO, port, dim, True) in self.met or (_ZERO, port, dim, False) in self.met

    def zeros(self) -> list[tuple[Port, Dim]]:
        return [(key[1], key[2]) for key in self.met if key[0] is Fill.ZERO]

    def _zero(self, port: Port, dim: Dim, for_free: bool) -> bool:
        flow, leaf = port.value.flow, port.value.leaf
        if flow is None:
            is_additive = leaf is not None and leaf.role in (Role.SHIFT, Role.BIAS)
            is_set = (leaf, port.axis, dim) in self.fills
            return (is_additive or is_set or not for_free) and self.assign(port, dim, Fill.ZERO)
        for term in () if flow.flat_at_zero else flow.terms:
            if not self._zero_term(port, dim, flow, term, for_free):
                return False
        return not flow.flat_at_zero

    def _zero_term(self, port: Port, dim: Dim, flow: Flow, term: Sequence[Factor], for_free: bool) -> bool:
        options = [(factor, ports) for factor in term if (ports := carriers(port, dim, factor))]
        if not options:
            return flow.side_by_side or any(
                isinstance(factor, int | float) and factor == 0 for factor in term
            )
        if len(options) > 1:
            options.sort(key=lambda option: _reluctance(option[1][0].value))
        mark = len(self._trail)
        for free in (True,) if for_free else (True, False):
            for factor, ports in options:
                for one in ports:
                    if not self._zero_factor(factor, one, dim, free):
                        self._undo(mark)
                        break
                else:
                    return True
        return False

    def _zero_factor(self, factor: Factor, port: Port, dim: Dim, for_free: bool) -> bool:
        if isinstance(factor, Centred) and factor.axis == port.axis:
            return self.is_mean(port, dim)
        return self.zero(port, dim, for_free=for_free)

    def is_mean(self, port: Port, dim: Dim) -> bool:
        return (Fill.MEAN, port, dim, None) in self.met

    def mean(self, port: Port, dim: Dim, scale: Leaf | None = None, over: Layout | None = None) -> bool:
        """New channels equal the mean of the old ones, once multiplied by the per-channel `scale`.

        The mean runs `over` the axis where it is wanted; on the way there, a reshape may have merged that
        axis with others.
        """
        key = (Fill.MEAN, port, dim, scale)
        if over is not None and not _covers(port.layout, over):
            return False
        return self._once(key, port, self._mean, port, dim, scale, over or port.layout)

    def _mean(self, port: Port, dim: Dim, scale: Leaf | None, over: Layout) -> bool:
        flow = port.value.flow
        if flow is None:
            return port.layout.size == over.size and self.assign(port, dim, Fill.MEAN, scale)
        if any(_varies(inner, dim) for gate in flow.gates for inner in carriers(port, dim, gate)):
            return False
        for term in flow.terms:
            ports = [inner for factor in term for inner in carriers(port, dim, factor)]
            gain = next((inner for inner in reversed(ports) if _is_vector(inner)), None)
            if len(ports) == 2 and gain and scale is None and gain.layout.size == over.size:
                ports.remove(gain)
                met = self.assign(gain, dim, Fill.TYPICAL) and self.mean(ports[0], dim, gain.value.leaf, over)
            else:
                # A term that is the same for all channels shifts their mean along with them.
                met = (
                    self.mean(ports[0], dim, scale, over) if len(ports) == 1 else not ports and scale is None
                )
            if not met:
                return False
        return True

    def copy(self, port: Port, dim: Dim) -> bool:
        """New channels repeat old ones."""
        flow = port.value.flow
        if flow is None:
            return self.assign(port, dim, Fill.COPY)
        ports = (inner for operand in flow.operands() for inner in carriers(port, dim, operand))
        return self._once((Fill.COPY, port, dim), port, lambda: all(self.copy(inner, dim) for inner in ports))

    def first_that_works(self, actions: Iterable[Callable[[], bool]]) -> bool:
        return any(self.attempt(action) for action in actions)


def _covers(layout: Layout, over: Layout) -> bool:
    """Whether `layout` is the axis `over`, perhaps times others."""
    return layout.size == over.size or {id(part) for part in factors(over)} <= {
        id(part) for part in factors(layout)
    }


def _reluctance(value: Value) -> int:
    """Zero an activation before a parameter, and a parameter before a mask, which would never learn."""
    return 0 if not value.static else 2 if value.leaf and not value.leaf.trainable else 1


def _is_vector(port: Port) -> bool:
    leaf = source_leaf(port.value)
    return leaf is not None and sum(axis.size != 1 for axis in leaf.axes) == 1


def _varies(port: Port, dim: Dim) -> bool:
    """False for a tensor that was only expanded along `dim`, such as an index or a node's degree."""
    while (flow := port.value.flow) and not flow.gates and len(operands := flow.operands()) == 1:
        if not (inner := carriers(port, dim, operands[0])):
            return False
        port = inner[0]
    return True
