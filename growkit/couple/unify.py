"""Make two layouts the same, refining their dimensions as far as needed.

Where no refinement fits, the dimensions involved are held for the reason `clash`.
"""

import math
from collections import deque
from collections.abc import Sequence

from growkit.couple.holds import Hold
from growkit.couple.layout import (
    Concat,
    Dim,
    Layout,
    Product,
    concat,
    dims,
    factors,
    fixed,
    hold,
    hold_of,
    is_held,
    product,
    resolve,
    segments,
)

# A channel shuffle refines a layout by itself for ever; real structures need a few levels.
_DEEPEST = 24


def merge(a: Layout, b: Layout) -> bool:
    """Unify them if that can't clash: they are one already, or lone dimensions of a size."""
    a, b = a if a.bound is None else resolve(a), b if b.bound is None else resolve(b)
    if a is not b and isinstance(a, Dim) and isinstance(b, Dim) and a.size == b.size:
        if b.hold:
            hold(a, b.hold)
        b.bound = a
        return True
    return a is b


def unify(a: Layout, b: Layout, clash: Hold, depth: int = 0) -> None:
    a, b = resolve(a), resolve(b)
    if a is b or (depth <= _DEEPEST and merge(a, b)):
        return
    if a.size != b.size or depth > _DEEPEST:
        hold(Concat([a, b]), clash)
    elif is_held(a):
        hold(b, hold_of(a))
    elif is_held(b):
        hold(a, hold_of(b))
    elif isinstance(a, Dim):
        _bind(a, b, clash)
    elif isinstance(b, Dim):
        _bind(b, a, clash)
    elif isinstance(a, Concat):
        _unify_segments(a, b, clash, depth + 1)
    elif isinstance(b, Concat):
        _unify_segments(b, a, clash, depth + 1)
    else:
        _unify_factors(a, b, clash, depth + 1)


def _bind(dim: Dim, layout: Layout, clash: Hold) -> None:
    inside = dims(layout)
    if dim not in inside:
        dim.bound = layout
        return
    # The sizes agree, so the other factors are of size one.
    for other in inside:
        if other is not dim:
            hold(other, clash)


def _unify_segments(joined: Layout, other: Layout, clash: Hold, depth: int) -> None:
    *parts, last = segments(joined)
    for part in parts:
        head, other = cut(other, part.size)
        unify(part, head, clash, depth)
    unify(last, other, clash, depth)


def _unify_factors(a: Layout, b: Layout, clash: Hold, depth: int) -> None:
    left, right = factors(a), factors(b)
    if len(left) < 2 or len(right) < 2:
        unify(product(left), product(right), clash, depth)
        return
    common = math.gcd(left[0].size, right[0].size)
    if common == 1 and 1 not in (left[0].size, right[0].size):
        hold(Concat([a, b]), clash)
        return
    outers, rests = [], []
    for first, *rest in (left, right):
        outer, inner = (first, fixed(1)) if first.size == common else divide(first, common, clash, depth)
        outers.append(outer)
        rests.append(product([inner, *rest]))
    unify(outers[0], outers[1], clash, depth)
    unify(rests[0], rests[1], clash, depth)


def cut(layout: Layout, size: int) -> tuple[Layout, Layout]:
    """The first `size` entries, and the rest."""
    layout = resolve(layout)
    if size <= 0 or size >= layout.size:
        return (fixed(0), layout) if size <= 0 else (layout, fixed(0))
    if isinstance(layout, Concat):
        parts, index = segments(layout), 0
        while size >= parts[index].size:
            size -= parts[index].size
            index += 1
        head, tail = cut(parts[index], size)
        return concat([*parts[:index], head]), concat([tail, *parts[index + 1 :]])
    if is_held(layout):
        return fixed(size, hold_of(layout)), fixed(layout.size - size, hold_of(layout))
    if isinstance(layout, Dim):
        pieces = Dim(size), Dim(layout.size - size)
        layout.bound = Concat(pieces)
        return pieces
    outer, *rest = factors(layout)
    if not rest:
        return cut(outer, size)
    inner = product(rest)
    blocks, inside = divmod(size, inner.size)
    before, after = cut(outer, blocks)
    if not inside:
        return product([before, inner]), product([after, inner])
    # One block straddles the cut; blocks can still be added on either side of it.
    straddling, after = cut(after, 1)
    hold(straddling, hold_of(fixed(1)))
    head, tail = cut(inner, inside)
    return concat([product([before, inner]), head]), concat([tail, product([after, inner])])


def divide(layout: Layout, count: int, clash: Hold, depth: int = 0) -> tuple[Layout, Layout]:
    """The layout as `count` equal blocks: which block, and where within a block."""
    layout = resolve(layout)
    size = layout.size // count
    if is_held(layout):
        return fixed(count, hold_of(layout)), fixed(size, hold_of(layout))
    outer, inner = Dim(count), Dim(size)
    if not isinstance(layout, Concat):
        unify(layout, Product([outer, inner]), clash, depth + 1)
        return outer, inner
    counts: list[Layout] = []
    pending: list[Layout] = []
    for part in segments(layout):
        pending.append(part)
        run = concat(pending)
        if run.size % size == 0:
            counts.append(Dim(run.size // size))
            blocks = inner if run.size == size else Product([counts[-1], inner])
            if blocks is inner:
                hold(counts[-1], hold_of(fixed(1)))
            unify(run, blocks, clash, depth + 1)
            pending = []
    return concat(counts), inner


def reshape(
    axes: Sequence[Layout], sizes: Sequence[int], may_grow: Sequence[bool], clash: Hold
) -> list[Layout]:
    """Deal the factors of `axes` out to axes of the new sizes.

    `may_grow` tells a size of one that counts something, such as a single head, from a mere extra axis.
    """
    if 0 in sizes:
        hold(Concat(axes), clash)
        return [fixed(size) for size in sizes]
    queue = deque(factor for axis in axes for factor in factors(axis))
    result: list[list[Layout]] = []
    for size, growing, next_grows in zip(sizes, may_grow, [*may_grow[1:], True], strict=False):
        taken: list[Layout] = []
        if size == 1 and growing and queue and not is_held(queue[0]):
            taken.append(_take(queue, 1, clash))
        while size > 1:
            taken.append(_take(queue, size, clash))
            size //= taken[-1].size
        if queue and queue[0].size == 1 and not next_grows:
            taken.append(queue.popleft())  # A single head, merged into the batch.
        result.append(taken)
    hold(Concat(list(queue)), clash)
    return [product(taken) for taken in result]


def _take(queue: deque[Layout], size: int, clash: Hold) -> Layout:
    """Remove a leading factor whose size divides `size`."""
    factor = queue.popleft()
    while size % factor.size and factor.size % size:
        # No factor ends where the new axis does, so the boundary has to stay where it is.
        merged = Product([factor, queue.popleft()])
        why = hold_of(merged) if is_held(merged) else clash
        hold(merged, why)
        factor = fixed(merged.size, why)
    if size % factor.size == 0:
        return factor
    outer, inner = divide(factor, size, clash)
    queue.extendleft(reversed(factors(inner)))
    return outer
