"""What a model says of its blocks besides their weights: their number, an entry or an index for each."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.integrations.transformers import has_config, quietly
from growkit.plan.blocks import block_lists
from growkit.torch_private import children_of
from growkit.trace import attributes
from growkit.trace.attributes import join

_COUNT = re.compile(r"(n|num|total)?_?(hidden_|encoder_|decoder_)?(layers?|blocks?)|depth")
_INDEX = re.compile(r"_?((layer|block)_?(idx|id|index|number|num)|idx)")
PER_BLOCK = re.compile(r".*(layer|block_type|dpr|drop_path|windows|attention_types).*")


def is_under(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


class BlockFacts:
    def __init__(self, model: nn.Module) -> None:
        modules = attributes.walk(model)
        self.model, self.modules, self.lists = model, dict(modules), block_lists(modules)
        self.owners, self.numbers = attributes.owners(model), attributes.numbers(model)
        self.stated = self._stated_by_configs()

    def length(self, name: str) -> int:
        return len(children_of(self.modules[name]))

    def siblings(self, name: str) -> list[str]:
        """The lists of the same length in the same module, with this one."""
        home = name.rpartition(".")[0]
        beside = (join(home, key) for key in children_of(self.modules[home])) if name else ()
        lists = [path for path in beside if isinstance(self.modules.get(path), nn.ModuleList)]
        return [path for path in lists if self.length(path) == self.length(name)] if name in lists else [name]

    def numbers_beside(self, name: str) -> list[str]:
        """The attributes of the list's owner that equal its length."""
        return [
            path
            for path, value in self.numbers.items()
            if type(value) is int
            and value == self.length(name)
            and path.rpartition(".")[0] == name.rpartition(".")[0]
        ]

    def _module_of(self, path: str) -> str:
        while path not in self.modules:
            path = path.rpartition(".")[0]
        return path

    def _lists_meant(self, path: str, length: int) -> list[str]:
        """The outermost block lists of that length in the module that has this attribute."""
        module = self._module_of(path)
        found = [
            name for name, blocks in self.lists.items() if len(blocks) == length and is_under(name, module)
        ]
        return [name for name in found if not any(other != name and is_under(name, other) for other in found)]

    def _stated_by_configs(self) -> dict[str, list[str]]:
        """Which lists a config's field sets the length of. Building with one block less shows that."""
        stated = {}
        for home, module in self.modules.items():
            prefix = join(home, "config.")
            for path, value in self.numbers.items() if has_config(module) else ():
                is_count = re.search("layer|depth|block", path.removeprefix(prefix)) and type(value) is int
                if path.startswith(prefix) and is_count and self._lists_meant(path, value):
                    holder: Any = nn.Module()
                    holder.config = copy.deepcopy(module.config)
                    attributes.write(holder, f"config.{path.removeprefix(prefix)}", value - 1)
                    with (
                        Attempt(f"building with another {path}"),
                        quietly(),
                        torch.random.fork_rng([]),
                        torch.device("meta"),
                    ):
                        twin = block_lists(
                            [(join(home, n), m) for n, m in type(module)(holder.config).named_modules()]
                        )
                        meant = (
                            name
                            for name, blocks in self.lists.items()
                            if is_under(name, home) and len(blocks) == value
                        )
                        shorter = [name for name in meant if len(twin.get(name, ())) < value]
                        stated[path] = [
                            n for n in shorter if not any(o != n and is_under(n, o) for o in shorter)
                        ]
        return stated

    def counts(self, added: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        """One that stands for several lists follows only if they grow alike."""
        changes = {}
        for path, value in self.numbers.items():
            if self.stated.get(path) or (type(value) is int and _COUNT.fullmatch(path.rpartition(".")[2])):
                amounts = {
                    added.get(name, 0) for name in self.stated.get(path) or self._lists_meant(path, value)
                }
                if len(amounts) == 1 and 0 not in amounts:
                    changes[path] = value, value + amounts.pop()
        return changes

    def entries(self, orders: Mapping[str, Sequence[int]], name: str) -> tuple[str, ...]:
        """The lists, such as `layer_types`, that have an entry for each block of the list `name`."""
        found = []
        for owner in self.owners:
            for key, value in owner.items:
                path = join(owner.path, key)
                is_plain = type(value) in (list, tuple) and not any(
                    isinstance(v, nn.Module | torch.Tensor) for v in value
                )
                if is_plain and PER_BLOCK.fullmatch(key) and f"{path}.0" not in self.stated:
                    meant = self._lists_meant(path, len(value))
                    if meant[:1] == [name] and all(orders.get(other) == orders[name] for other in meant):
                        found.append(path)
        return tuple(found)


def renumber(block: nn.Module, shift: int) -> None:
    """Move the indices, such as the `layer_idx` that picks a block's place in a key-value cache."""
    for module in block.modules():
        for key, value in vars(module).items():
            if type(value) is int and _INDEX.fullmatch(key):
                vars(module)[key] = value + shift
