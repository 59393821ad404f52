"""Attributes that name blocks by their numbers, and where those numbers go when blocks are added."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from growkit.integrations import layer_fields
from growkit.integrations.layer_fields import Meaning
from growkit.integrations.libraries import is_users
from growkit.settings import names
from growkit.settings.lists import BlockLists
from growkit.trace.attributes import Owner, join

# Hidden states are tried first: that is exact however the number is used, as new blocks change no state.
_POSSIBLE = (Meaning.COUNT, Meaning.OUTPUT, Meaning.KIND)


class Reference(NamedTuple):
    """A number or a list of numbers that may name blocks of the list `target`."""

    owner: Owner
    name: str
    value: Any
    target: str
    # What it may mean, the likeliest first. None is that it names no blocks.
    meanings: tuple[Meaning | None, ...]
    is_guess: bool

    @property
    def path(self) -> str:
        return join(self.owner.path, self.name)

    def repeats(self, other: "Reference") -> bool:
        """Whether this is the same setting, as a module's copy of its config's field is."""
        is_alike = _is_flat(self.value) or self.name == other.name
        return (
            is_alike and self.target == other.target and _numbers_in(self.value) == _numbers_in(other.value)
        )

    def edits(self, meaning: Meaning | None, order: Sequence[int]) -> Iterator[tuple[str, tuple[Any, Any]]]:
        """The old and the new value, and those of the attributes that repeat it in another form."""
        if meaning is not None:
            new = moved(self.value, meaning, order)
            values = {
                self.name: new,
                **layer_fields.stage_fields(self.owner.thing, self.name, new, len(order)),
            }
            for name, value in values.items():
                if (old := dict(self.owner.items).get(name, value)) != value:
                    yield join(self.owner.path, name), (old, value)


def moved(value: Any, meaning: Meaning, order: Sequence[int]) -> Any:
    """`value` for a list whose new places hold the old blocks `order`, or copies of them."""
    depth = max(order) + 1
    if isinstance(value, list | tuple):
        if meaning is Meaning.KIND:
            return type(value)(place for place, old in enumerate(order) if old in value)
        # In a pair such as (layer, head), only the first is a layer.
        return type(value)(
            moved(item, meaning, order)
            if type(item) is int
            else type(item)([moved(item[0], meaning, order), *item[1:]])
            for item in value
        )
    if meaning is Meaning.LAST:
        return value and len(order) - moved(depth - value, Meaning.COUNT, order)
    if value < 0:
        # There is one more hidden state than there are blocks.
        extra = meaning is Meaning.COUNT
        return moved(value + depth + extra, meaning, order) - len(order) - extra
    if meaning is Meaning.OUTPUT:
        return moved(value + 1, Meaning.COUNT, order) - 1
    return order.index(value) if value < depth else max(value, len(order))


def references(lists: BlockLists) -> Iterator[Reference]:
    """Yield those that a library is known to have, and those that the blocks, a name or the code suggest."""
    for owner in lists.owners:
        for name, value in owner.items:
            if _numbers_in(value):
                yield from _references_of(lists, owner, name, value)


def _references_of(lists: BlockLists, owner: Owner, name: str, value: Any) -> Iterator[Reference]:
    known, numbers = layer_fields.known_meaning(owner.thing, name), _numbers_in(value)
    is_own = names.BLOCK_COUNT.fullmatch(name) or names.BLOCK_INDEX.fullmatch(name)
    is_named = names.LAYER_NUMBERS.fullmatch(name) and not is_own
    nearby = lists.beside(join(owner.path, name)) if known or is_named or lists.is_read(owner, name) else []
    if not nearby:
        return
    depth = lists.length(target := max(nearby, key=lists.length))
    if name.endswith("out_indices") and layer_fields.stage_count(owner.thing) not in (None, depth):
        return
    if min(numbers) < -depth - bool(known) or (max(numbers) > depth and not known):
        return
    first = known or (_by_kinds(value, lists.kinds(target)) if is_named else None)
    is_guess = bool(is_named) and not first and len(nearby) == 1 and _may_guess(owner, name, value)
    first = Meaning.COUNT if is_guess else first
    for each in [target] if first else nearby:
        yield Reference(owner, name, value, each, (first, *_others(value, first)), is_guess)


def _may_guess(owner: Owner, name: str, value: Any) -> bool:
    """A library's other fields are left alone. `head_layers = 2` and `stage_blocks = [2, 2]` are counts."""
    is_index = (
        not name.endswith("s") if type(value) is int else list(value) == sorted(set(_numbers_in(value)))
    )
    return is_index and (is_users(type(owner.thing)) or isinstance(owner.thing, dict))


def _others(value: Any, first: Meaning | None) -> list[Meaning | None]:
    possible = _POSSIBLE if _is_flat(value) else _POSSIBLE[:2]
    return [meaning for meaning in (*possible, None) if meaning is not first]


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(item) is int for item in value)


def _numbers_in(value: Any) -> Collection[int]:
    """The number itself, those of a list, or the first of each pair in a list."""
    items = value if type(value) in (list, tuple) else [value]
    firsts = [item[0] if _is_flat(item) and item else item for item in items]
    return firsts if all(type(item) is int for item in firsts) else ()


def _by_kinds(value: Any, kinds: Sequence[object]) -> Meaning | None:
    """The meaning under which the value sets apart just the blocks that are built otherwise."""
    places = range(len(kinds))
    if type(value) is int:
        chosen = (
            {Meaning.COUNT: places[:value], Meaning.LAST: places[len(kinds) - value :]} if value > 0 else {}
        )
    else:
        chosen = {Meaning.KIND: value}
    for meaning, members in chosen.items():
        inside, outside = ({kinds[i] for i in places if (i in members) == is_in} for is_in in (True, False))
        # Where every block is of a kind of its own, any single one would seem set apart.
        is_telling = len(set(kinds)) < max(len(kinds), 3)
        if is_telling and len(inside) == 1 and outside and inside.isdisjoint(outside):
            return meaning
    return None
