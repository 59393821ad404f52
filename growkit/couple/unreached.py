"""Hold what other paths show to the user, and what a layer that no path reached could be reading."""

from collections.abc import Collection, Iterable, Sequence

from torch import fx

from growkit.couple.groups import ChannelGroup
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import Dim, dims, hold
from growkit.couple.values import Coupling
from growkit.trace.graph import Trace, Unreached
from growkit.trace.paths import PathKind

# FiLM and adaLN write up to this many values for each channel.
_MOST_WRITTEN = 6


def hold_other_interfaces(
    trace: Trace, coupling: Coupling, opened: Collection[Dim], chosen: Collection[Dim]
) -> None:
    """`opened` are the inputs and outputs that are to grow, and `chosen` the groups that the user named."""

    def keep(nodes: Iterable[fx.Node], reason: str, exempt: Collection[Dim] = ()) -> None:
        for value in (coupling.values[node] for node in nodes if node in coupling.values):
            for dim in (dim for axis in value.axes for dim in dims(axis)):
                if not dim.hold and dim not in opened and dim not in exempt:
                    hold(dim, Hold(Cause.INTERFACE, reason))

    for path, inputs, outputs, _ in trace.paths:
        if path.kind is not PathKind.INNER:
            keep(inputs, f"it is an input of {path.label}")
            is_given = path.kind in (PathKind.GIVEN, PathKind.TRAINING, PathKind.LAYER)
            advice = "" if is_given else "; choose it with only= to widen it"
            keep(outputs, f"it is an output of {path.label}{advice}", () if is_given else chosen)
    for nodes, what in trace.interfaces:
        keep(nodes, f"it {what}", chosen)


def hold_for_unreached(trace: Trace, groups: Sequence[ChannelGroup]) -> None:
    inputs = [
        size
        for node in trace.paths[0].inputs
        for size in (*node.meta["shape"][1:2], *node.meta["shape"][2:][-1:])
    ]
    parts = [*(group.width for group in groups), *inputs]
    for layer in trace.unreached:
        widths = {w for w in {group.width for group in groups} if _may_touch(layer, w, parts)}
        reason = (
            f"{layer.layer}, which no example reaches, may use it; "
            f"add a growkit.Example that runs it, such as Example(..., method={layer.layer!r})"
        )
        for group in groups:
            if group.width in widths and not group.dim.hold and not _is_inside(group, layer):
                hold(group.dim, Hold(Cause.UNUSED, reason))


def _is_inside(group: ChannelGroup, layer: Unreached) -> bool:
    return all(f"{name}.".startswith(f"{layer.layer}.") for name in group.layers)


def _may_touch(layer: Unreached, width: int, parts: list[int]) -> bool:
    if width in layer.reads or width in layer.writes:
        return True
    if layer.may_split and any(width in (2 * read, 3 * read) for read in layer.reads):
        return True
    if not layer.may_combine:
        return False
    others = list(parts)
    others.remove(width)
    # Bit n is set if some of the other widths add up to n.
    sums = 1
    for part in others:
        sums = (sums | sums << part) & ((2 << max(layer.reads, default=0)) - 1)
    is_read = any(not read % width or (read > width and sums >> (read - width) & 1) for read in layer.reads)
    return is_read or any(not write % width and write <= _MOST_WRITTEN * width for write in layer.writes)
