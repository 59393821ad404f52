"""Find where a model keeps like blocks: in a container, or in numbered attributes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from growkit.torch_private import children_of

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class BlockList(NamedTuple):
    # The container, or the module that has the numbered attributes.
    path: str
    # The names of its members there.
    names: tuple[str, ...]
    is_container: bool = True

    def __hash__(self) -> int:
        return hash((self.path, self.names[0]))


def numbered(name: str) -> tuple[str, int | None]:
    """Split a name such as "block3" into its stem and its number."""
    match = re.fullmatch(r"(.*?)(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


def block_positions(members: Sequence[nn.Module], may_alternate: bool) -> list[int]:
    """Find the members that have layers inside, and are of a neighbour's class or are the only one.

    In a list whose classes `may_alternate`, as attention and Mamba blocks do, it is enough that one recurs.
    """
    kinds = [type(member) for member in members]
    alternates = may_alternate and len(set(kinds)) < len(kinds)
    return [
        place
        for place, member in enumerate(members)
        if member is not None and children_of(member) and any(True for _ in member.parameters())
        if len(members) == 1
        or kinds[max(place - 1, 0) : place + 2].count(kinds[place]) > 1
        or (alternates and not isinstance(member, CONTAINERS))
    ]


def find_lists(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[BlockList, dict[int, nn.Module]]]:
    """Yield each list that has a block in it, with its blocks by their positions."""
    for path, module in modules:
        children, is_container = children_of(module), isinstance(module, CONTAINERS)
        for names in [list(children)] if is_container else _numbered_names(list(children)):
            members = [children[name] for name in names]
            positions = block_positions(members, isinstance(module, nn.ModuleList))
            if positions and len(set(map(id, members))) == len(members):
                yield (
                    BlockList(path, tuple(names), is_container),
                    {place: members[place] for place in positions},
                )


def _numbered_names(names: list[str]) -> list[list[str]]:
    by_stem = defaultdict(list)
    for name in names:
        if name[-1].isdigit():
            by_stem[numbered(name)[0]].append(name)
    return [group for group in by_stem.values() if len(group) > 1]


def block_lists(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, list[nn.Module]]:
    """The members of each container of blocks, by its path."""
    by_path = dict(modules)
    paths = (found.path for found, _ in find_lists(modules) if found.is_container)
    return {path: list(children_of(by_path[path]).values()) for path in paths}
