"""When each block of a model joins the training, and which block it starts as a copy of."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from growkit.errors import RequestError
from growkit.plan.blocks import Block

# From this share of the steps on, this share of each list's blocks trains.
STAGES = {0.0: 0.25, 0.2: 0.5, 0.55: 1.0}


class Entry(NamedTuple):
    block: Block
    # The share of the steps after which it joins.
    time: float
    # None if no block like it has trained by then.
    source: Block | None


def check_stages(stages: Mapping[float, float]) -> None:
    pairs = list(stages.items()) if isinstance(stages, Mapping) else []
    if not (
        len(pairs) > 1
        and all(isinstance(number, Real) for pair in pairs for number in pair)
        and all(a[0] < b[0] < 1 and 0 < a[1] < b[1] for a, b in pairwise(pairs))
        and (pairs[0][0], pairs[-1][1]) == (0, 1)
    ):
        raise RequestError(
            f"stages maps shares of the steps to shares of the blocks, both rising, as in {STAGES}: the "
            f"first starts at 0, and the last has all blocks; got {stages!r:.80}"
        )


def entries_for(
    blocks: Sequence[Block], lengths: Mapping[str, int], stages: Mapping[float, float]
) -> list[Entry]:
    """A list's last `blocks` join late, and repeat those before them in turn. `lengths` counts all."""
    lists, entries = defaultdict(list), []
    for block in blocks:
        lists[block.parent].append(block)
    for parent, own in lists.items():
        others = lengths[parent] - len(own)
        counts = {
            time: max(math.ceil(round(share * lengths[parent], 6)) - others, 0)
            for time, share in stages.items()
        }
        for (_, before), (time, after) in pairwise(counts.items()):
            copies: Counter[object] = Counter()
            for block in own[before:after]:
                alike = [other for other in own[:before] if other.form == block.form]
                entries.append(Entry(block, time, alike[copies[block.form] % len(alike)] if alike else None))
                copies[block.form] += 1
    return entries
