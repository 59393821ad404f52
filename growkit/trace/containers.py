"""Find and replace the tensors inside arguments and results."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from growkit.integrations.transformers import is_transformers, results_in

_DEPTH = 8


def is_record(value: Any) -> bool:
    """Whether an object is there for its attributes, as a dataclass is."""
    has_state = hasattr(value, "__dict__") or hasattr(value, "__dataclass_fields__")
    is_code = isinstance(value, type | ModuleType | nn.Module | Enum) or hasattr(value, "__qualname__")
    return has_state and not is_code and not isinstance(value, torch.Tensor | int | float | str)


def attributes_of(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return vars(record)
    return {name: getattr(record, name) for name in record.__dataclass_fields__ if hasattr(record, name)}


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], depth: int = _DEPTH) -> Any:
    """Apply `change` to every tensor inside `value`. Containers are copied, and keep their classes."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):
        return value._replace(data=change(value.data))
    if not depth:
        return value
    if isinstance(value, tuple | list | deque):
        items = [map_tensors(item, change, depth - 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not (is_record(value) and not isinstance(value, dict)):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_tensors(item, change, depth - 1)
        return mapping
    if is_record(value) and any(True for _ in _tensors_in(value, depth)):
        record = copy.copy(value)
        for name, item in attributes_of(value).items():
            object.__setattr__(record, name, map_tensors(item, change, depth - 1))
        return record
    return value


def _tensors_in(
    value: Any, depth: int, items_of: Callable[[Any], Any] | None = None
) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        for item in (items_of or contents)(value):
            yield from _tensors_in(item, depth - 1, items_of)


def contents(value: Any) -> Any:
    """Return the items of a container, or the attribute values of a record."""
    if isinstance(value, tuple | list | deque):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return attributes_of(value).values() if is_record(value) else ()


def _results(output: Any) -> Any:
    if is_transformers(output):
        return results_in(output) if isinstance(output, Mapping) else ()
    return contents(output)


def output_tensors(output: Any, depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    """Yield the tensors that make up a model's result, which growth must leave as they are."""
    return _tensors_in(output, depth, _results)
