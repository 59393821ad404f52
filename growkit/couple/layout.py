"""The layout of a tensor axis: segments of products of dimensions.

A `Dim` starts out whole and is refined when an operation looks inside it: `chunk` makes it a `Concat`,
a view into heads makes it a `Product`. Growth appends entries to a `Dim`, and the layouts around it say
where those land on each axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from growkit.couple.holds import POSITION, Hold

size_of = attrgetter("size")


class Dim:
    __slots__ = ("bound", "hold", "size")

    def __init__(self, size: int, hold: Hold | None = None) -> None:
        self.size = size
        self.hold = hold
        self.bound: Layout | None = None


class Concat:
    __slots__ = ("items", "size")
    bound = None

    def __init__(self, items: Sequence[Layout]) -> None:
        self.items = items
        self.size: int = sum(map(size_of, items))


class Product:
    """Factors from the outermost to the innermost, as in a row-major reshape."""

    __slots__ = ("items", "size")
    bound = None

    def __init__(self, items: Sequence[Layout]) -> None:
        self.items = items
        self.size: int = math.prod(map(size_of, items))


Layout = Dim | Concat | Product


def fixed(size: int, why: Hold = POSITION) -> Dim:
    return Dim(size, why)


def concat(items: Iterable[Layout]) -> Layout:
    kept = [item for item in items if item.size]
    return kept[0] if len(kept) == 1 else Concat(kept) if kept else fixed(0)


def product(items: Iterable[Layout]) -> Layout:
    kept = [item for item in items if item.size != 1 or not is_held(item)]
    return kept[0] if len(kept) == 1 else Product(kept) if kept else fixed(1)


def resolve(layout: Layout) -> Layout:
    root = layout.bound
    if root is None:
        return layout
    while root.bound is not None:
        root = root.bound
    layout.bound = root
    return root


# An analysis calls the next four some ten times an operation, mostly for a lone Dim.


def dims(layout: Layout) -> list[Dim]:
    if layout.bound is not None:
        layout = resolve(layout)
    if isinstance(layout, Dim):
        return [layout]
    return [dim for item in layout.items for dim in dims(item)]


def contains(layout: Layout, dim: Dim) -> bool:
    if layout.bound is not None:
        layout = resolve(layout)
    return layout is dim if isinstance(layout, Dim) else dim in dims(layout)


def is_held(layout: Layout) -> bool:
    if layout.bound is not None:
        layout = resolve(layout)
    return layout.hold is not None if isinstance(layout, Dim) else all(map(is_held, layout.items))


def hold(layout: Layout, why: Hold) -> None:
    if layout.bound is not None:
        layout = resolve(layout)
    if not isinstance(layout, Dim):
        for item in layout.items:
            hold(item, why)
    elif layout.hold is None or why.cause < layout.hold.cause:
        layout.hold = why


def hold_of(layout: Layout) -> Hold:
    """The most informative reason among those of a held layout."""
    holds = [dim.hold for dim in dims(layout) if dim.hold]
    return next((why for why in holds if not why.is_incidental), holds[0] if holds else POSITION)


def _flatten(layout: Layout, kind: type[Concat] | type[Product]) -> list[Layout]:
    if layout.bound is not None:
        layout = resolve(layout)
    if not isinstance(layout, kind):
        return [layout]
    return [part for item in layout.items for part in _flatten(item, kind)]


def segments(layout: Layout) -> list[Layout]:
    return _flatten(layout, Concat)


def factors(layout: Layout) -> list[Layout]:
    return [item for item in _flatten(layout, Product) if item.size != 1 or not is_held(item)]
