"""Groups: the sets of tensor axes that grow together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from growkit.couple.holds import GROUP_SIZE, MODEL_OUTPUT, Cause
from growkit.couple.layout import Concat, Dim, Layout, dims, factors, hold, is_held, resolve, segments
from growkit.couple.sizes import SizeSystem
from growkit.couple.values import Coupling, Leaf, Mixing, Role


@dataclass(eq=False)
class ChannelGroup:
    """One dimension that some layer writes. `unit` channels make one entry of it: a head, say."""

    name: str
    dim: Dim
    unit: int
    writers: list[str] = field(default_factory=list)
    members: list[tuple[Leaf, int]] = field(default_factory=list)
    # The size of an axis that is held as a whole, and of which `dim` is only the part that says why.
    held_width: int = 0

    @property
    def width(self) -> int:
        return self.held_width or self.dim.size * self.unit

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(leaf.layer for leaf, _ in self.members))


def find_groups(coupling: Coupling) -> tuple[list[ChannelGroup], SizeSystem]:
    # Most layouts recur in several tensors.
    layouts = dict.fromkeys(resolve(layout) for leaf in coupling.leaves.values() for layout in leaf.axes)
    stored = {layout: dict.fromkeys(dims(layout)) for layout in layouts}
    system = SizeSystem(coupling, set().union(*stored.values()))
    # First the holds that no choice avoids, so that the choice falls on a factor that can grow.
    system.solve()
    interface = (axis for value in (*coupling.inputs, *coupling.outputs) for axis in value.axes)
    averaged = _averaged_heads(coupling)
    for layout in (*stored, *interface):
        _choose_factor(layout, averaged)
    system.solve()
    return written_groups(coupling, stored), system


def written_groups(coupling: Coupling, known: Mapping[Layout, Iterable[Dim]] = {}) -> list[ChannelGroup]:
    """Return a group for each dimension that a layer writes. `known` has the dimensions of some layouts."""
    groups = _named_groups(coupling)
    for leaf in coupling.leaves.values():
        for axis, layout in enumerate(leaf.axes):
            for dim in known.get(resolve(layout)) or dict.fromkeys(dims(layout)):
                if dim in groups:
                    groups[dim].members.append((leaf, axis))
    return list(groups.values())


def _averaged_heads(coupling: Coupling) -> set[tuple[Layout, Layout]]:
    """Heads that are averaged and not joined, each with the channels that remain."""
    return {
        (resolve(mix.layout), resolve(mix.result.axes[-1]))
        for mix in coupling.mixes
        if mix.kind is Mixing.MEAN
        and 0 < mix.result.ndim == mix.ports[0].value.ndim - 1 == mix.ports[0].axis + 1
    }


def _choose_factor(layout: Layout, averaged: set[tuple[Layout, Layout]]) -> None:
    """Of each product one factor grows: the outermost, so that heads and groups are added whole."""
    for segment in () if isinstance(resolve(layout), Dim) else segments(layout):
        parts = factors(segment)
        free = [part for part in parts if not is_held(part)]
        if len(parts) > 1 and free:
            chosen = next((part for part in free if part.size > 1), free[0])
            if (chosen, free[-1]) in averaged:
                chosen = free[-1]
            for part in free:
                if part is not chosen:
                    hold(part, GROUP_SIZE)
            _choose_factor(chosen, averaged)
        elif free and free[0] is not segment:
            _choose_factor(free[0], averaged)


def _with_units(layout: Layout, unit: int = 1) -> Iterator[tuple[Dim, int]]:
    layout = resolve(layout)
    if isinstance(layout, Dim):
        yield layout, unit
        return
    for index, item in enumerate(layout.items):
        others = () if isinstance(layout, Concat) else (*layout.items[:index], *layout.items[index + 1 :])
        channels = unit
        for other in others:
            if not all(dim.hold and dim.hold.cause is Cause.STRUCTURE for dim in dims(other)):
                channels *= other.size
        yield from _with_units(item, channels)


def _representatives(layout: Layout) -> list[tuple[Dim, int, int]]:
    """The free dimensions and, for a part that has none, the one that best says why, with the part's size."""
    if isinstance(layout := resolve(layout), Dim):
        return [(layout, 1, layout.size if layout.hold else 0)]
    found = list(_with_units(layout))
    if is_held(layout):
        causes = [
            (dim.hold.cause, index)
            for index, (dim, _) in enumerate(found)
            if dim.hold and not dim.hold.is_incidental
        ]
        dim, unit = found[min(causes)[1]] if causes else max(found, key=lambda item: item[0].size * item[1])
        return [(dim, unit, layout.size)]
    if len(parts := segments(layout)) > 1:
        return [item for part in parts for item in _representatives(part)]
    return [(dim, unit, 0) for dim, unit in found if dim.hold is None]


def _named_groups(coupling: Coupling) -> dict[Dim, ChannelGroup]:
    groups: dict[Dim, ChannelGroup] = {}
    measured: set[Dim] = set()
    for leaf in [leaf for leaf in coupling.leaves.values() if leaf.written_axes and leaf.trainable]:
        written = [leaf.axes[axis] for axis in sorted(leaf.written_axes)]
        for dim, unit, held_width in [item for axis in written for item in _representatives(axis)]:
            if dim not in groups:
                groups[dim] = ChannelGroup(leaf.layer, dim, unit, held_width=held_width)
            if leaf.role is Role.DENSE and dim not in measured:
                # A table of one bias per head would count a head as one channel.
                groups[dim].unit = unit
                measured.add(dim)
            if leaf.layer not in groups[dim].writers:
                groups[dim].writers.append(leaf.layer)
    names: Counter[str] = Counter()
    # A tied embedding writes the hidden channels and the vocabulary; the first gets the plain name.
    for group in sorted(groups.values(), key=lambda group: group.dim.hold == MODEL_OUTPUT):
        names[group.name] += 1
        group.name += f"#{names[group.name]}" * (names[group.name] > 1)
    return groups
