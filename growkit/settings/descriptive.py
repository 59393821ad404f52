"""Size attributes that no traced code reads, such as `num_features`, and the widths that they describe.

The evidence is the layers that the constructor makes from the same number. Without any, one that is named
like a width is matched with a width of its module that has its value, which is a guess.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from growkit.couple.expressions import Expressions
from growkit.couple.groups import ChannelGroup
from growkit.couple.values import Coupling
from growkit.settings import names
from growkit.settings.constructors import parts_sized_by
from growkit.trace.attributes import join
from growkit.trace.graph import Trace

# A `dim` is often an axis, and then never as large as a width worth following.
_LAST_AXIS = 4


class NewWidths:
    """The sizes that the widths in and around each module grow to."""

    def __init__(
        self, trace: Trace, coupling: Coupling, groups: Sequence[ChannelGroup], growth: Mapping[Any, int]
    ) -> None:
        self.calls, self.coupling, self.growth = trace.calls, coupling, growth
        self.modules = dict(trace.modules)
        self.value = Expressions(coupling).value
        # By module and old size: the new sizes of its weights' axes, and its new numbers of heads.
        self.inside: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        self.heads: dict[tuple[str, int], set[int]] = defaultdict(set)
        # The same for all axes, by tensor and by module.
        self.axes: dict[tuple[str, int], set[int]] = defaultdict(set)
        for leaf in coupling.leaves.values():
            for layout in leaf.axes:
                for module in (leaf.name, *_enclosing(leaf.name)):
                    self.axes[module, layout.size].add(self.value(layout, growth))
            for axis in leaf.summed_axes | leaf.written_axes if leaf.written_axes else ():
                size = self.value(leaf.axes[axis], growth)
                for module in _enclosing(leaf.name):
                    self.inside[module, leaf.axes[axis].size][size] += 1
        for group in groups:
            for layer in group.writers if group.unit > 1 else ():
                for module in (layer, *_enclosing(layer)):
                    self.heads[module, group.dim.size].add(self.value(group.dim, growth))

    def at(self, call: str, side: str, old: int) -> set[int]:
        """What the axes of size `old` become in the "inputs", "outputs" or "weights" of a module."""
        if side == "weights":
            return set(self.inside[call, old])
        nodes = getattr(self.calls[call][0], side) if self.calls.get(call) else []
        values = [self.coupling.values[node] for node in nodes if node in self.coupling.values]
        axes = [axis for value in values for axis in value.axes[value.ndim > 1 :] if axis.size == old]
        sizes = {self.value(axis, self.growth) for axis in axes}
        # Beside channels that grow, a side of the image may have the same size.
        return sizes - {old} or sizes

    def by_constructor(self, path: str, old: int) -> int | None:
        """The new value of a number that the constructor also gives to torch's layers as a size."""
        home, _, name = path.rpartition(".")
        if home not in self.modules or not self.axes.get((home, old)):
            return None
        parts = (join(home, part) for part in parts_sized_by(type(self.modules[home])).get(name, ()))
        sizes = [
            self.axes[part, old] for part in parts if self.axes.get((part, old)) and self._is_plain(part)
        ]
        return first_single([set.intersection(*sizes)] if sizes else [])

    def _is_plain(self, part: str) -> bool:
        """A class of someone else's may take the number for anything, such as a length."""
        layers = self.modules[part].modules() if part in self.modules else ()
        return all(type(layer).__module__.startswith("torch.") for layer in layers)

    def guess(self, path: str, old: int) -> int | None:
        """The new value of an attribute that is named like a width or a number of heads."""
        name = names.name_of(path)
        module = path[: path.rindex(name)].rstrip(".")
        if names.HEAD_COUNT.fullmatch(name):
            return first_single([self.heads[module, old]])
        is_axis = old <= _LAST_AXIS and name.endswith(("dim", "dims"))
        is_side = name == "width" and join(module, "height") in self.coupling.numbers
        if is_axis or is_side or not names.WIDTH.fullmatch(name) or names.NO_WIDTH.fullmatch(name):
            return None
        return first_single(self._clues(module, name, old))

    def _clues(self, module: str, name: str, old: int) -> Iterator[set[int]]:
        """The sizes that the attribute may have to take, from the most telling source to the least."""
        inside, words = self.inside[module, old], names.words(name)
        inputs, outputs = self.at(module, "inputs", old), self.at(module, "outputs", old)
        if words & {"out", "output", "classes"}:
            yield outputs
        elif words & {"in", "input"}:
            yield inputs
        elif names.INNER_WIDTH.fullmatch(name):
            yield set(inside - Counter(inputs) - Counter(outputs))
        yield set(inside)
        if ranked := inside.most_common():
            # A stream is on more weights than the inside of any block.
            is_inner = names.INNER_WIDTH.fullmatch(name) and "hidden" not in words
            yield from () if is_inner else (outputs & inside.keys(), inputs & inside.keys())
            yield {size for size, count in ranked if count == ranked[-1 if is_inner else 0][1]}


def first_single(clues: Iterable[set[int]]) -> int | None:
    """The size of the first clue that leaves only one."""
    return next((min(sizes) for sizes in clues if len(sizes) == 1), None)


def _enclosing(name: str) -> list[str]:
    return ["", *(name[:end] for end, letter in enumerate(name) if letter == ".")]
