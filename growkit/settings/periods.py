"""Repeating patterns of layer kinds, such as a full attention after every five local ones.

Some configs state only the period, and llama.cpp and vLLM take that of some families for granted. So new
blocks go in as whole periods, and the rest continue the pattern at the end.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

from growkit.integrations import layer_fields
from growkit.settings import names
from growkit.settings.lists import BlockLists, Orders, kinds_in
from growkit.settings.rebuild import Rebuild
from growkit.settings.solver import Solution
from growkit.trace import attributes


def period_of_list(lists: BlockLists, name: str, entries: Collection[str], numbers: Mapping[str, int]) -> int:
    """The period of a block list, from how its blocks are built and from their `entries`."""
    kinds = lists.kinds(name)
    stated = {number for path, number in numbers.items() if names.words(path) & names.PERIOD}
    # Two blocks that differ only in a setting, such as Swin's shift, are one period.
    stated |= {2} if len({kind.layers for kind in kinds}) == 1 else set()
    columns = []
    for path in (path for path in entries if not names.RANDOMNESS.search(path)):
        if not isinstance(own := attributes.read(lists.model, path), dict):
            owner, _, field = path.rpartition(".")
            usual = layer_fields.usual_entries(attributes.read(lists.model, owner), field) or ()
            stated.add(period_of(list(map(repr, usual))))
            columns.append(map(repr, own))
    return period_of(list(zip(kinds, *columns, strict=True)), stated)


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


def builds_alike(before: Rebuild, solution: Solution, orders: Orders) -> bool:
    """Whether a solved config builds each old block as it was, and each new one with its source's layers."""
    after = solution.built
    if after is None or solution.wrong_sizes or not layer_fields.reads_back(after.settings):
        return False
    for name in (name for name in orders if attributes.join(name, "len") in solution.outline.sizes):
        old, new = (kinds_in(each.module.get_submodule(each.config.inner(name))) for each in (before, after))
        for place, source in enumerate(orders[name]):
            is_old = orders[name].index(source) == place
            if new[place].layers != old[source].layers or (is_old and new[place] != old[source]):
                return False
    return True
