"""A model's block lists: which of them an attribute speaks of, and which of their blocks are alike."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.integrations.layer_fields import part_counted
from growkit.settings import names
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.code import has_users_code, words_of
from growkit.trace.sizes import plain

# For each list that grows, the old place of the block that is at each new place, or is copied there.
Orders = Mapping[str, Sequence[int]]
# Words by which an attribute and a list are known to belong to the same part of a model.
_PARTS = ("vision visual image", "text language", "audio speech", "backbone", "decoder", "encoder")


def is_under(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


class Kind(NamedTuple):
    """How a block is built, apart from its index and its rates of dropout."""

    # Its class, and the names and shapes of its parameters.
    layers: tuple[Any, ...]
    settings: frozenset[Any]


class BlockLists:
    """`paths` are those of the model's block lists."""

    def __init__(self, model: nn.Module, paths: Collection[str]) -> None:
        walked = attributes.walk(model)
        self.model, self.paths, self.modules = model, paths, dict(walked)
        self.owners = attributes.owners(model, walked)
        # A dictionary of settings, such as Lightning's `hparams`, has attributes like a config.
        self.owners += [
            attributes.Owner(
                join(owner.path, name), value, [item for item in value.items() if str(item[0]).isidentifier()]
            )
            for owner in self.owners
            for name, value in owner.items
            if isinstance(value, dict) and attributes.is_record(name, value)
        ]
        self._users_words = {
            word for _, module in walked if has_users_code(module) for word in words_of(module)
        }
        self._lengths = Counter(map(self.length, paths))
        # For the path of each config, the outermost module that is built from it.
        users = {id(vars(module).get("config")): path for path, module in reversed(walked)}
        self._users = {
            owner.path: users[id(owner.thing)] for owner in self.owners if id(owner.thing) in users
        }
        self._outermost: dict[str, list[str]] = {}
        self._kinds: dict[str, list[Kind]] = {}

    def children(self, name: str) -> Collection[str]:
        return children_of(self.modules[name])

    def length(self, name: str) -> int:
        return len(self.children(name))

    def is_inside(self, path: str, lists: Collection[str]) -> bool:
        """Whether `path` leads into a block of one of these lists."""
        inside = ((name, path.removeprefix(join(name, ""))) for name in lists if is_under(path, name))
        return any(rest.partition(".")[0] in self.children(name) for name, rest in inside)

    def is_read(self, owner: attributes.Owner, name: str) -> bool:
        """Whether a module's methods mention its attribute, or any of the user's methods a config's field."""
        return name in (words_of(owner.thing) if isinstance(owner.thing, nn.Module) else self._users_words)

    def _home(self, path: str) -> str:
        """The module that has the attribute at `path`, or that is built from the config that has it."""
        while path not in self.modules and path not in self._users:
            path = path.rpartition(".")[0]
        return self._users.get(path, path)

    def _in_named_part(self, path: str, lists: list[str]) -> list[str]:
        """Those of the lists that lie in the part that the attribute names, such as the decoder."""
        home = self._home(path)
        said = names.all_words(path.removeprefix(home)) | {part_counted(names.name_of(path))}
        for part in (set(words.split()) for words in _PARTS):
            if said & part:
                lists = [each for each in lists if names.all_words(each.removeprefix(home)) & part] or lists
        return lists

    def beside(self, path: str) -> list[str]:
        """The outermost lists that the attribute at `path` can speak of."""
        home = self._home(path)
        if home not in self._outermost:
            self._outermost[home] = _outermost(
                [name for name in self.paths if is_under(name, home) and self.length(name) > 1]
            )
        return self._in_named_part(path, self._outermost[home])

    def of_length(self, path: str, length: int) -> list[str]:
        """The same, among the lists of that length."""
        home = self._home(path)
        found = [name for name in self.paths if self.length(name) == length and is_under(name, home)]
        return self._in_named_part(path, _outermost(found))

    def has_entries_for(self, value: Any, name: str) -> bool:
        """Whether a value can have an entry for each block of a list, or for some by their numbers."""
        if type(value) is dict:
            return bool(value) and all(type(key) is int and 0 <= key < self.length(name) for key in value)
        if type(value) not in (list, tuple) or len(value) != self.length(name):
            return False
        are_depths = all(type(item) is int for item in value) and Counter(value) <= self._lengths
        return not are_depths and not any(isinstance(item, nn.Module | torch.Tensor) for item in value)

    def kinds(self, name: str) -> list[Kind]:
        if name not in self._kinds:
            self._kinds[name] = kinds_in(self.modules[name])
        return self._kinds[name]


def _outermost(lists: list[str]) -> list[str]:
    found: list[str] = []
    for name in lists:
        # A list comes before those inside it.
        found += [] if found and is_under(name, found[-1]) else [name]
    return found


def with_copies(entries: Any, order: Sequence[int]) -> Any:
    """A list of the blocks' entries, or a dictionary by their numbers, once the blocks are in `order`."""
    if type(entries) is dict:
        return {place: entries[old] for place, old in enumerate(order) if old in entries}
    if type(entries) not in (list, tuple):
        raise TypeError(f"{type(entries).__name__} has no entries for blocks")
    return type(entries)(entries[old] for old in order)


def without_copies(entries: Any, order: Sequence[int]) -> Any:
    """The inverse of `with_copies`."""
    return with_copies(entries, [order.index(old) for old in range(max(order) + 1)])


def kinds_in(blocks: nn.Module) -> list[Kind]:
    return [_kind_of(block) for block in children_of(blocks).values()]


def _kind_of(block: nn.Module) -> Kind:
    settings = {
        (path, name, value)
        for path, module in attributes.walk(block)
        if not names.RANDOMNESS.search(f"{path} {type(module).__name__}".lower())
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name != "training" and not name.startswith("_")
        if not names.BLOCK_INDEX.fullmatch(name) and not names.RANDOMNESS.search(name)
    }
    shapes = ((name, parameter.shape) for name, parameter in block.named_parameters())
    return Kind((type(block), *shapes), frozenset(settings))


def plain_lists(model: nn.Module, path: str = "") -> dict[str, Any]:
    """The model's lists of whole numbers and of texts, by path."""
    return {
        join(path, join(owner.path, name)): type(value)(map(plain, value))
        for owner in attributes.owners(model)
        for name, value in owner.items
        if type(value) in (list, tuple) and all(isinstance(item, int | str) for item in value)
    }
