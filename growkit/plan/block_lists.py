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


def is_block(members: Sequence[nn.Module], position: int) -> bool:
    """Whether a member has layers inside, and is of a neighbour's class or is the only one."""
    neighbours = [*members[max(position - 1, 0) : position], *members[position + 1 : position + 2]]
    member = members[position]
    is_repeated = not neighbours or any(type(neighbour) is type(member) for neighbour in neighbours)
    return (
        is_repeated
        and member is not None
        and bool(children_of(member))
        and any(True for _ in member.parameters())
    )


def find_lists(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[BlockList, list[nn.Module]]]:
    """Yield each list that has a block in it, with its members."""
    for path, module in modules:
        children, is_container = children_of(module), isinstance(module, CONTAINERS)
        for names in [list(children)] if is_container else _numbered_names(list(children)):
            members = [children[name] for name in names]
            are_distinct = len(set(map(id, members))) == len(members)
            if are_distinct and any(is_block(members, position) for position in range(len(members))):
                yield BlockList(path, tuple(names), is_container), members


def _numbered_names(names: list[str]) -> list[list[str]]:
    by_stem = defaultdict(list)
    for name in names:
        if name[-1].isdigit():
            by_stem[numbered(name)[0]].append(name)
    return [group for group in by_stem.values() if len(group) > 1]


def block_lists(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, list[nn.Module]]:
    """The members of each container of blocks, by its path."""
    return {found.path: members for found, members in find_lists(modules) if found.is_container}
