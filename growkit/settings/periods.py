"""Repeating patterns of layer kinds, such as a full attention after every five local ones.

Some configs state only the period, and llama.cpp and vLLM take that of some families for granted. So new
blocks go in as whole periods, and the rest continue the pattern at the end.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence


def period_of(kinds: Sequence[Hashable], stated: Collection[int] = ()) -> int:
    """The length of the pattern, or 1. It has to occur twice or be `stated`; the first blocks may differ."""
    depth = len(kinds)
    found = [
        (start + period, period)
        for start in range(max(depth // 4, 1) + 1)
        for period in range(1, depth - start + 1)
        if start + 2 * period <= depth or (period in stated and len(set(kinds[start:])) > 1)
        if kinds[start : depth - period] == kinds[start + period :]
    ]
    return min(found, default=(0, 1))[1]


def in_pattern(order: Sequence[int], period: int, *, at_end: bool = False) -> list[int]:
    """As many new blocks as `order` has, at places where every block's kind stays in step with the period."""
    depth = max(order) + 1
    whole, rest = divmod(len(order) - depth, period)
    turns = depth // period
    after = Counter(
        depth if at_end else depth - period * (turns - math.ceil((n + 1) * turns / whole))
        for n in range(whole)
    )
    new: list[int] = []
    for done in range(1, depth + 1):
        new += [done - 1, *[*range(done - period, done)] * after[done]]
    return [*new, *range(depth - period, depth - period + rest)]
