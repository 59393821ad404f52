"""When each block of a model joins the training, and which block it starts as a copy of."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from torch import nn

from growkit.errors import RequestError
from growkit.plan.blocks import Block
from growkit.plan.identity import Constants
from growkit.trace.tensors import first_names

# From this share of the steps on, this share of each list's blocks trains.
STAGES = {0.0: 0.25, 0.2: 0.5, 0.55: 1.0}
# The winner of benchmarks/schedule_search.py, for a model with a list of at least so many blocks.
DEEP_STAGES, DEEP = {0.0: 1 / 12, 0.25: 2 / 12, 0.55: 4 / 12, 0.8: 8 / 12, 0.92: 1.0}, 12


class Silence(NamedTuple):
    """The values, by parameter name, under which a block returns its input."""

    # Those of its branches, which open once it has joined.
    branches: Constants
    # A post-norm block's last norm, and that of the block before it. Without a gain or a shift, the first
    # changes nothing after the second.
    own_norm: Constants
    earlier_norm: Constants

    @property
    def constants(self) -> Constants:
        return self.branches | self.own_norm | self.earlier_norm


class Entry(NamedTuple):
    """A block that joins late. It names its tensors, since sharding or widening makes them anew."""

    path: str
    # The modules that the model calls: the block itself, unless it is a container.
    parts: tuple[str, ...]
    silence: Silence
    # The share of the steps after which it joins.
    time: float
    # Each tensor that no other layer shares, with the one that it starts as a copy of. That is None if no
    # block like it has trained by then.
    sources: dict[str, str | None]


def check_stages(stages: Mapping[float, float]) -> None:
    pairs = list(stages.items()) if isinstance(stages, Mapping) else []
    if not (
        len(pairs) > 1
        and all(isinstance(number, Real) for pair in pairs for number in pair)
        and all(a[0] < b[0] < 1 and 0 <= a[1] < b[1] for a, b in pairwise(pairs))
        and (pairs[0][0], pairs[-1][1]) == (0, 1)
    ):
        raise RequestError(
            f"stages maps shares of the steps to shares of the blocks, both rising, as in {STAGES}: the "
            f"first starts at 0, and the last has all blocks; got {stages!r:.80}"
        )


def _unshared(model: nn.Module, blocks: Sequence[Block]) -> dict[Block, list[str]]:
    """The names of each block's parameters and buffers, without those that another layer has too."""
    first = first_names(model)
    uses, found = Counter(first.values()), {}
    for block in blocks:
        inside = Counter(first[f"{block.path}.{name}"] for name in first_names(block.module))
        found[block] = [name for name, count in inside.items() if count == uses[name]]
    return found


def silences_of(model: nn.Module, blocks: Sequence[Block]) -> dict[Block, Silence]:
    """For the blocks that can return their input while the rest trains.

    They come in the order in which they run.
    """
    own, silences = _unshared(model, blocks), {}
    for earlier, block in pairwise([None, *blocks]):
        if not block or not block.identity:
            continue
        silence, allowed = Silence(block.identity.constants, block.identity.last_norm, {}), own[block]
        if silence.own_norm:
            is_next = (
                earlier and earlier.parent == block.parent and abs(earlier.position - block.position) == 1
            )
            if not (is_next and earlier and earlier.identity and earlier.identity.last_norm):
                continue
            silence, allowed = (
                silence._replace(earlier_norm=earlier.identity.last_norm),
                allowed + own[earlier],
            )
        if silence.constants.keys() <= set(allowed):
            silences[block] = silence
    return silences


def entries_for(
    model: nn.Module,
    blocks: Sequence[Block],
    silences: Mapping[Block, Silence],
    stages: Mapping[float, float],
) -> list[Entry]:
    """Choose which of the blocks in `silences` wait, earliest first.

    Those that train are spread over their list.
    """
    own, lists, entries = _unshared(model, list(silences)), defaultdict(list), []
    for block in silences:
        lists[block.parent, block.home.names[0]].append(block)
    steady = [block for block in blocks if block not in silences]
    for training in lists.values():
        length = len(training[0].home.names)
        others = length - len(training)
        for (_, share), (time, _) in reversed(list(pairwise(stages.items()))):
            count = max(max(round(share * length), share > 0) - others, 0)
            earlier = [training[(index + 1) * len(training) // count - 1] for index in range(count)]
            for block in (block for block in training if block not in earlier):
                source = _nearest(block, earlier) or _nearest(block, steady)
                sources = {
                    name: source.path + name.removeprefix(block.path) if source else None
                    for name in own[block]
                }
                entries.append(Entry(block.path, block.parts, silences[block], time, sources))
            training[:] = earlier
    return sorted(entries, key=lambda entry: entry.time)


def _nearest(block: Block, trained: Collection[Block]) -> Block | None:
    """The next like block, or else the last. A copy learns better in front of its source than behind it."""
    alike = [other for other in trained if other.form == block.form]
    return next(iter([other for other in alike if other.position > block.position] + alike[::-1]), None)
