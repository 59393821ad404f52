"""Choose the places of new blocks, and the blocks that they are copies of."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from growkit.errors import RequestError, some
from growkit.plan.block_lists import BlockList
from growkit.plan.blocks import Block

PLACES = ("even", "end", "stages")
# For each block that new ones follow, the blocks that those are copies of.
Sources = dict[Block, list[Block]]
# For each list that grows, the old position of the block that is at each new one, or is copied there.
Layout = dict[BlockList, list[int]]


def choose_places(blocks: list[Block], count: int | None, where: Sequence[str]) -> dict[Block, int]:
    """Return how many new blocks come after each of the chosen ones."""
    count = count or len(where)
    if where == ("end",):
        return {blocks[-1]: count}
    if where == ("stages",):
        return dict.fromkeys({block.home: block for block in blocks}.values(), count)
    if where != ("even",):
        by_path = {block.path: block for block in blocks}
        if unknown := [name for name in where if name not in by_path]:
            raise RequestError(
                f"where is {', '.join(PLACES)}, or blocks to insert after; {unknown[0]!r} is none of them. "
                f"The blocks that can be repeated are {some(list(by_path), 6)}"
            )
        if count < len(where):
            raise RequestError(
                f"{count} new block(s) can't go to {len(where)} places; add more, or name fewer"
            )
        blocks = [by_path[name] for name in where]
    return Counter(blocks[math.ceil((number + 1) * len(blocks) / count) - 1] for number in range(count))


def backward_lists(blocks: Sequence[Block]) -> set[BlockList]:
    """The lists whose blocks run from the last to the first."""
    positions = defaultdict(list)
    for block in blocks:
        positions[block.home].append(block.position)
    return {home for home, own in positions.items() if own[1:] and all(a > b for a, b in pairwise(own))}


def choose_sources(
    blocks: list[Block], places: dict[Block, int], backward: set[BlockList], is_exact: bool
) -> Sources:
    """Choose the blocks to copy after each place: as many as are needed of the like ones that end there."""
    alike: dict[object, list[Block]] = defaultdict(list)
    sources = {}
    for block in blocks:
        run = alike[block.form]
        # In a list that runs in no simple order, a copy must still lie behind its source.
        if run and (run[-1].position < block.position) == (block.home in backward):
            run.clear()
        run.append(block)
        if block in places:
            # The gain of a post-norm block's last norm has to move to the last of its copies.
            run = [block] if is_exact and block.identity and block.identity.last_norm else run
            sources[block] = [run[index % len(run)] for index in range(-places[block], 0)]
    return sources


def layout_of(sources: Sources, backward: set[BlockList]) -> Layout:
    copies: dict[BlockList, dict[int, list[int]]] = defaultdict(dict)
    for place, run in sources.items():
        copies[place.home][place.position] = [block.position for block in run]

    def order(home: BlockList) -> Iterator[int]:
        for position in range(len(home.names)):
            run = [position, *copies[home].get(position, ())]
            yield from reversed(run) if home in backward else run

    return {home: list(order(home)) for home in copies}
