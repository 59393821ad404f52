"""Find, read and write the numbers that a model keeps about its own sizes.

A path such as `norm.normalized_shape.0` or `config.hidden_size` leads through submodules,
configuration objects, dictionaries of settings and sequences.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.integrations.transformers import has_labels
from growkit.torch_private import PADDING_BY_SIDE, children_of
from growkit.trace.sizes import Attribute, traced

# These are never widths, and every convolution has them.
_SPATIAL = frozenset({"kernel_size", "stride", "padding", "dilation", "output_padding", PADDING_BY_SIDE})
_SKIPPED = _SPATIAL | frozenset(vars(nn.Module()))
_SCALARS = frozenset({int, float, bool, str, tuple, type(None)})
_NEVER_NUMBERS = frozenset({bool, str, type(None)})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_CONFIG_CLASSES = ("Config", "Namespace", "Cfg", "Args", "Settings", "Options", "Params", "FeatureInfo")
# The containers that are looked into, by name. timm's `pretrained_cfg` describes the published weights.
_RECORDS = re.compile(
    r"(?!pretrained_|default_)(.*_)?"
    r"(config|conf|cfg|args|settings|options|h?params(_initial)?|info|internal_dict|axes_lengths)"
)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def ancestors(path: str) -> list[str]:
    """The paths of the modules that something lies in, from the model's own, which is empty, inwards."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts))]


def walk(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the modules with their paths, like `named_modules`, whose nested generators are far slower."""
    found, seen = [], set()
    waiting: list[tuple[str, Any]] = [("", model)]
    while waiting:
        path, module = item = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            found.append(item)
            if children := children_of(module):
                prefix = f"{path}." if path else ""
                waiting += [(prefix + name, child) for name, child in children.items()][::-1]
    return found


def is_config(value: Any) -> bool:
    """Whether a value is a configuration object: a dataclass, or one whose class is named like one."""
    if (
        type(value) in _SCALARS
        or isinstance(value, nn.Module | type | dict)
        or not hasattr(value, "__dict__")
    ):
        return False
    return is_dataclass(value) or type(value).__name__.endswith(_CONFIG_CLASSES)


@lru_cache(maxsize=4096)
def _names_a_record(name: str) -> bool:
    return bool(_RECORDS.fullmatch(name))


def is_record(name: str, value: Any) -> bool:
    """Whether an attribute is a container of settings, such as Lightning's `hparams`."""
    return isinstance(value, dict | list | tuple) and _names_a_record(name)


def _replaced(container: Any, changes: dict[Any, Any]) -> Any:
    """Return a copy of a container with other entries. The original may belong to another model."""
    if not isinstance(container, dict):
        return type(container)([changes.get(index, item) for index, item in enumerate(container)])
    changed = copy.copy(container)
    for key, value in changes.items():
        dict.__setitem__(changed, key, value)
        # Some dictionaries keep each entry as an attribute too.
        if key in getattr(changed, "__dict__", ()):
            vars(changed)[key] = value
    return changed


def _mapped(path: str, value: Any, change: Callable[[str, Any], Any], depth: int = 4) -> Any:
    """Apply `change` to the sizes and eps values inside `value`. Return `value` itself if none changes."""
    if _is_int(value) or (isinstance(value, float) and is_eps(path.rpartition(".")[2])):
        return change(path, value)
    entries: Any = ()
    if isinstance(value, dict):
        entries = [(key, item) for key, item in value.items() if isinstance(key, str) and "." not in key]
    elif type(value) in _SEQUENCES:
        entries = enumerate(value)
    changes = {
        key: new
        for key, item in (entries if depth else ())
        if (new := _mapped(f"{path}.{key}", item, change, depth - 1)) is not item
    }
    return _replaced(value, changes) if changes else value


def is_eps(name: str) -> bool:
    return "eps" in name.lower()


class Owner(NamedTuple):
    """A module or configuration object, with the attributes that are not torch's bookkeeping."""

    path: str
    thing: Any
    items: list[tuple[str, Any]]


def owners(model: nn.Module, walked: list[tuple[str, nn.Module]] | None = None) -> list[Owner]:
    """List every module and configuration object, once, under the first path that reaches it."""
    found: list[Owner] = []
    seen: set[int] = set()
    for path, module in walked or walk(model):
        _add_with_configs(path, module, seen, found)
    return found


def configs(path: str, config: Any) -> list[Owner]:
    """List a configuration object and those nested in it."""
    found: list[Owner] = []
    _add_with_configs(path, config, set(), found)
    return found


def _add_with_configs(path: str, thing: Any, seen: set[int], found: list[Owner]) -> None:
    state = vars(thing)
    items = [(name, state[name]) for name in filterfalse(_SKIPPED.__contains__, state)]
    found.append(Owner(path, thing, items))
    for name, value in items:
        if type(value) not in _SCALARS and id(value) not in seen and is_config(value):
            seen.add(id(value))
            _add_with_configs(join(path, name), value, seen, found)


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def numbers(model: nn.Module) -> dict[str, Any]:
    """Return the numbers that the model's modules and configs keep, by path."""
    return numbers_of(owners(model))


def numbers_of(found: list[Owner], *, label: bool = False) -> dict[str, Any]:
    """Return the owners' numbers by path. With `label`, also replace them by traced numbers."""
    numbers: dict[str, Any] = {}
    owned = {id(owner.thing) for owner in found}

    def noted(path: str, number: Any) -> Any:
        numbers[path] = number
        return traced(number, Attribute(path)) if label and type(number) in (int, float) else number

    for path, owner, items in found:
        prefix, state = f"{path}." if path else "", vars(owner)
        for name, value in items:
            if type(value) in _NEVER_NUMBERS or id(value) in owned:
                continue
            if type(value) is int or _is_int(value) or (isinstance(value, float) and is_eps(name)):
                state[name] = noted(prefix + name, value)
            elif isinstance(value, float):
                numbers[prefix + name] = value
            elif type(value) in _SEQUENCES and value and all(map(_is_int, value)):
                sizes = [noted(f"{prefix}{name}.{index}", item) for index, item in enumerate(value)]
                state[name] = type(value)(sizes) if label else value
            elif is_record(name, value):
                state[name] = _mapped(prefix + name, value, noted)
        if isinstance(owner, nn.RMSNorm):
            numbers.setdefault(prefix + "eps", None)
        if "id2label" in state and has_labels(owner):
            numbers[prefix + "num_labels"] = len(owner.id2label)
    return numbers


def _child(owner: Any, name: str) -> Any:
    if isinstance(owner, tuple | list):
        return owner[int(name)]
    if isinstance(owner, dict):
        return owner[name]
    if isinstance(owner, nn.Module) and name in children_of(owner):
        return children_of(owner)[name]
    if isinstance(owner, nn.Module) or is_config(owner):
        return vars(owner)[name]
    raise KeyError(name)


def read(model: nn.Module, path: str) -> Any:
    """Return the value at a path. Raises LookupError or ValueError if the path leads nowhere."""
    value: Any = model
    for name in path.split(".") if path else ():
        value = _child(value, name)
    return value


def write(model: nn.Module, path: str, value: Any) -> None:
    """Set the value at a path. Containers on the way are copied, not changed."""
    parent, _, name = path.rpartition(".")
    owner = read(model, parent)
    if isinstance(owner, tuple | list | dict):
        write(model, parent, _replaced(owner, {name if isinstance(owner, dict) else int(name): value}))
    elif name == "num_labels" and has_labels(owner):
        names = {index: owner.id2label.get(index, f"LABEL_{index}") for index in range(value)}
        vars(owner).update(id2label=names, label2id={label: index for index, label in names.items()})
    else:
        # A list from JSON may stand for a tuple.
        was_tuple = type(value) is list and type(vars(owner).get(name)) is tuple
        vars(owner)[name] = tuple(value) if was_tuple else value
