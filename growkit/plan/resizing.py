"""How tensors and attributes change size: plain data with no weight values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple


class Fill(StrEnum):
    """What the new entries along an axis are."""

    ZERO = "zero"
    ONE = "one"
    RANDOM = "random"  # normal, with the tensor's `std`
    NOISE = "noise"  # normal, with the spread of the old entries
    POSITIVE = "positive"  # small, positive and all different
    MEAN = "mean"  # the mean of the old entries along the axis
    TYPICAL = "typical"  # their mean magnitude, or one if that is zero
    COPY = "copy"
    SPLIT = "split"  # a copy that shares the old entry's value with it, unequally
    BALANCED = "balanced"  # random, and summing to zero over the copies of one entry
    STANDARD = "standard"  # balanced around the mean of each row, with that row's variance


DRAWN = (Fill.RANDOM, Fill.NOISE, Fill.POSITIVE, Fill.BALANCED)


class Run(NamedTuple):
    """`kept` old entries, then `added` new ones. Copies cycle through the last `span` old entries."""

    kept: int
    added: int = 0
    span: int = 0
    fill: Fill = Fill.ZERO
    # Old entries after the kept ones that are cut off, which is never exact.
    dropped: int = 0


@dataclass(frozen=True)
class AxisGrowth:
    axis: int
    runs: tuple[Run, ...]
    # Positions that keep their place and count as new, such as the padding rows that new tokens take.
    reused: range = range(0)

    @property
    def old_size(self) -> int:
        return sum(run.kept + run.dropped for run in self.runs)

    @property
    def new_size(self) -> int:
        return sum(run.kept + run.added for run in self.runs)

    def placed(self) -> Iterator[tuple[Run, int, int]]:
        """Each run, with where its kept entries start on the old axis and on the new."""
        old = new = 0
        for run in self.runs:
            yield run, old, new
            old += run.kept + run.dropped
            new += run.kept + run.added

    def old_positions(self) -> list[int]:
        return [start + i for run, _, start in self.placed() for i in range(run.kept)]

    def new_positions(self, *fills: Fill) -> list[int]:
        """Where the new entries are: all of them, or those with one of the given fills."""
        chosen = [
            (run, start + run.kept) for run, _, start in self.placed() if not fills or run.fill in fills
        ]
        return [start + i for run, start in chosen for i in range(run.added)]


@dataclass(frozen=True)
class TensorGrowth:
    # In the order of filling: where new rows and new columns meet, the later axis decides.
    axes: tuple[AxisGrowth, ...] = ()
    std: float = 0.0
    # The per-channel scale that follows this tensor, and that MEAN has to allow for.
    scaled_by: str | None = None
    # Old values become (value + offset) * factor - offset. Only norms need this.
    factor: float = 1.0
    offset: float = 0.0
    # The row of an embedding, counted before growth, in which nothing is drawn.
    padding_row: int | None = None
    # What the variance that STANDARD keeps takes off its count.
    correction: int = 0
    # Added to what MEAN fills in.
    shift: float = 0.0
    # All values of the new tensor, for a table that the constructor computes from the sizes.
    values: tuple[float, ...] | None = None

    @property
    def rounds(self) -> bool:
        """Whether exactness rests on computed values, which a 16-bit dtype can't store."""
        computed = (Fill.MEAN, Fill.SPLIT, Fill.BALANCED, Fill.STANDARD, Fill.TYPICAL)
        return self.factor != 1 or any(
            run.added and run.fill in computed for a in self.axes for run in a.runs
        )

    def rescaled(self, old: Any) -> Any:
        return old if self.factor == 1 else (old + self.offset) * self.factor - self.offset

    def unscaled(self, new: Any) -> Any:
        return new if self.factor == 1 else (new + self.offset) / self.factor - self.offset

    def new_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = {growth.axis: growth.new_size for growth in self.axes}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


@dataclass(frozen=True, kw_only=True)
class Resizing:
    tensors: dict[str, TensorGrowth] = field(default_factory=dict)
    # Path to (old value, new value).
    attributes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    seed: int = 0
    # The model's own inputs and outputs that grow, by their place among its input or output tensors.
    inputs: dict[int, TensorGrowth] = field(default_factory=dict)
    outputs: dict[int, TensorGrowth] = field(default_factory=dict)
    # The user chose the channels, so outputs that no example asked for may widen.
    may_widen_other_outputs: bool = False

    @property
    def rounds(self) -> bool:
        return any(growth.rounds for growth in self.tensors.values())
