"""Take the user's data out of a described example, and leave the options that choose a way through the model.

A batch may hold captions, file names, ids and ages beside its tensors, and a model gets published.
"""

import inspect
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from growkit.trace.attributes import walk
from growkit.trace.code import methods_of

_TEXT = "text"
# A tuple of up to this many numbers is an option, such as a size.
_LONGEST_OPTION = 4


class DataRemover:
    """Keeps a text only if the model has it in its code or settings, and a number only if it is an option."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @cached_property
    def _known(self) -> set[Any]:
        modules = [module for _, module in walk(self.model)]
        code = [list(methods_of(kind).values()) for kind in set(map(type, modules))]
        settings = [[v for k, v in vars(m).items() if not k.startswith("_growkit")] for m in modules]
        return {_TEXT, *_constants([*code, *settings], set())}

    def clean(self, entry: Any) -> Any:
        """Return the description of an example, with stand-ins for its data."""
        try:
            sizes = {0, 1, -1, *_sizes(entry)}
            args = [self._argument(value, sizes) for value in entry["args"]["tuple"]]
            kwargs = {name: self._argument(value, sizes) for name, value in entry["kwargs"]["dict"].items()}
            return {"method": entry["method"], "args": {"tuple": args}, "kwargs": {"dict": kwargs}}
        except (LookupError, TypeError, AttributeError):
            return None  # A damaged file's, from which no example could be made.

    def _argument(self, value: Any, sizes: set[int]) -> Any:
        items = value.get("tuple", [value]) if isinstance(value, dict) else [value]
        is_option = len(items) <= _LONGEST_OPTION and all(type(item) in (int, float) for item in items)
        return value if is_option else self._cleaned(value, sizes)

    def _cleaned(self, value: Any, sizes: set[int]) -> Any:
        if isinstance(value, str):
            return value if value in self._known else _TEXT
        if type(value) in (int, float):
            return value if value in sizes else type(value)(1)
        if not isinstance(value, dict) or "shape" in value:
            return value
        if "dict" not in value:
            return {kind: [self._cleaned(item, sizes) for item in items] for kind, items in value.items()}
        return {
            "dict": {
                key if key in self._known else f"{_TEXT}{place}": self._cleaned(item, sizes)
                for place, (key, item) in enumerate(value["dict"].items())
            }
        }


def _sizes(value: Any) -> Iterator[int]:
    """The sizes of the example's tensors, which are stored anyway."""
    if isinstance(value, dict) and isinstance(value.get("shape"), list):
        yield from value["shape"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sizes(item)


def _constants(value: Any, seen: set[int], depth: int = 7) -> Iterator[str]:
    """The texts in a value. For a function, also those in its code and in the globals that it names."""
    parts: list[Any] = []
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = list(value)
    elif isinstance(value, type) and issubclass(value, Enum):
        parts = [member.value for member in value]
    elif isinstance(value, CodeType):
        parts = [*value.co_consts, *value.co_names, *value.co_varnames]
    elif isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        own = inspect.unwrap(value)
        if isinstance(own, FunctionType):
            named = map(own.__globals__.get, own.__code__.co_names)
            parts = [own.__code__, own.__defaults__, own.__kwdefaults__, *named]
    for part in parts if depth else ():
        yield from _constants(part, seen, depth - 1)
