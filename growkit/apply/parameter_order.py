"""Where new parameters go in an optimizer's group.

A state_dict goes by position, so they go where the user's code would put them for the grown model.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any


def with_new(
    members: list[Any], added: list[str], order: Sequence[str], source_of: Callable[[str], str]
) -> list[Any]:
    """Insert the names `added` among a group's `members`: names, and parameters that are not the model's.

    `order` has all names in the model's order, and `source_of` gives the one that a new one is a copy of.
    """
    ranks = {name: rank for rank, name in enumerate(order)}
    members, own = list(members), [ranks[name] for name in members if isinstance(name, str)]
    if own != sorted(own):
        copies = {name: source_of(name) for name in added if source_of(name) != name}
        for prefix in {_list_of(name, source) for name, source in copies.items()}:
            members = _with_copies(members, copies, prefix, order)
    present = {name for name in members if isinstance(name, str)}
    following: dict[str | None, list[str]] = {}
    previous, missing = None, set(added) - present
    for name in order:
        if name in missing:
            following.setdefault(previous, []).append(name)
        previous = name if name in present else previous
    return [
        name
        for member in members
        for name in (
            [*following.pop(None, ()), member, *following.get(member, ())]
            if isinstance(member, str)
            else [member]
        )
    ] + following.get(None, [])


def _list_of(copy: str, source: str) -> str:
    """The beginning that both names share: the path of their block list, with its dot."""
    pairs = zip(copy.split("."), source.split("."), strict=False)
    return "".join(f"{part}." for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _with_copies(members: list[Any], copies: dict[str, str], prefix: str, order: Sequence[str]) -> list[Any]:
    """A copy joins the same pass over the block list as its source, at its own block's turn."""
    parts = {name: name.removeprefix(prefix).partition(".") for name in order if name.startswith(prefix)}
    turns = {block: turn for turn, block in enumerate(dict.fromkeys(block for block, *_ in parts.values()))}
    places = {name: turns[block] for name, (block, *_) in parts.items()}
    result = []
    for run, direction in _passes(members, places):
        sources = {name for name in run if isinstance(name, str)}
        if new := [
            name for name, source in copies.items() if source in sources and _list_of(name, source) == prefix
        ]:
            inner = list(dict.fromkeys(parts[name][2] for name in run + new))
            run = sorted(run + new, key=lambda name: (direction * places[name], inner.index(parts[name][2])))
        result += run
    return result


def _passes(members: list[Any], places: dict[str, int]) -> Iterator[tuple[list[Any], int]]:
    """Split the members into stretches that go through the list one way: forwards (1) or backwards (-1)."""
    run, direction = list[Any](), 0
    for member in members:
        step = places[member] - places[run[-1]] if run and member in places and run[-1] in places else None
        if run and (step is None or step * direction < 0):
            yield run, direction or 1
            run, direction = [], 0
        elif step:
            direction = 1 if step > 0 else -1
        run.append(member)
    yield run, direction or 1
