"""When each block of a model joins the training, and which block it starts as a copy of."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from torch import nn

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

    def sources(self) -> dict[nn.Parameter, nn.Parameter | None]:
        """Each of the block's parameters, with the one that it starts as a copy of."""
        theirs = dict(self.source.module.named_parameters()) if self.source else {}
        return {own: theirs.get(name) for name, own in self.block.module.named_parameters()}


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
    """The blocks that train are spread evenly over their list. `lengths` also counts those that always do."""
    lists, entries = defaultdict(list), []
    for block in blocks:
        lists[block.parent].append(block)
    for parent, training in lists.items():
        others = lengths[parent] - len(training)
        for (_, share), (time, _) in reversed(list(pairwise(stages.items()))):
            count = max(max(round(share * lengths[parent]), 1) - others, 0)
            earlier = [training[(index + 1) * len(training) // count - 1] for index in range(count)]
            entries += [Entry(b, time, _nearest(b, earlier)) for b in training if b not in earlier]
            training[:] = earlier
    return entries


def _nearest(block: Block, trained: Sequence[Block]) -> Block | None:
    """The next like block, or else the last. A copy learns better in front of its source than behind it."""
    alike = [other for other in trained if other.form == block.form]
    return next(iter([other for other in alike if other.position > block.position] + alike[::-1]), None)
