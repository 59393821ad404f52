"""Find, read and write the numbers that a model keeps about its own sizes.

A path such as `norm.normalized_shape.0` or `config.hidden_size` leads through submodules,
configuration objects and sequences.
"""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

from torch import nn

from growkit.trace.sizes import Attribute, traced

# These are never widths, and every convolution has them.
_SPATIAL = frozenset({"kernel_size", "stride", "padding", "dilation", "output_padding"})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_config(value: Any) -> bool:
    if isinstance(value, nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    return is_dataclass(value) or type(value).__name__.endswith(("Config", "Namespace"))


def has_labels(owner: Any) -> bool:
    """A transformers config keeps its number of classes as the length of a dictionary of their names."""
    return not isinstance(owner, nn.Module) and isinstance(vars(owner).get("id2label"), dict)


def is_eps(name: str) -> bool:
    return "eps" in name.lower()


def owners(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every module and configuration object, once, under the first path that reaches it."""
    seen: set[int] = set()
    for path, module in model.named_modules():
        yield from _with_configs(path, module, seen)


def _with_configs(path: str, owner: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    yield path, owner
    for name, value in own_items(owner):
        if id(value) not in seen and is_config(value):
            seen.add(id(value))
            yield from _with_configs(join(path, name), value, seen)


def own_items(owner: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(owner).items() if item[0] not in _MODULE_INTERNALS]


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def map_numbers(path: str, owner: Any, change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """`change(path, number)` over the owner's own numbers and sequences of ints, by attribute name."""
    changed = {}
    for name, value in own_items(owner):
        if name in _SPATIAL:
            continue
        if _is_int(value) or isinstance(value, float):
            changed[name] = change(join(path, name), value)
        elif type(value).__name__ in ("tuple", "list", "Size") and value and all(map(_is_int, value)):
            changed[name] = type(value)(
                [change(f"{join(path, name)}.{index}", item) for index, item in enumerate(value)]
            )
    return changed


def numbers(model: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, owner in owners(model):
        map_numbers(path, owner, found.setdefault)
        if isinstance(owner, nn.RMSNorm):
            found[join(path, "eps")] = owner.eps  # It may be None.
        if has_labels(owner):
            found[join(path, "num_labels")] = len(owner.id2label)
    return found


def label(path: str, owner: Any) -> None:
    """Replace the owner's sizes and eps values by numbers that know their path."""

    def labelled(where: str, number: Any) -> Any:
        wanted = type(number) is int or (type(number) is float and is_eps(where.rpartition(".")[2]))
        return traced(number, Attribute(where)) if wanted else number

    vars(owner).update(map_numbers(path, owner, labelled))


def configs(path: str, config: Any) -> list[tuple[str, Any]]:
    """A configuration object and those nested in it."""
    return list(_with_configs(path, config, set()))


def label_config(path: str, config: Any) -> None:
    for where, owner in configs(path, config):
        label(where, owner)


def _child(owner: Any, name: str) -> Any:
    if isinstance(owner, tuple | list):
        return owner[int(name)]
    if isinstance(owner, nn.Module) and name in owner._modules:
        return owner._modules[name]
    if isinstance(owner, nn.Module) or is_config(owner):
        return vars(owner)[name]
    raise KeyError(name)


def read(model: nn.Module, path: str) -> Any:
    """Raises LookupError or ValueError when the path leads nowhere."""
    value: Any = model
    for name in path.split(".") if path else ():
        value = _child(value, name)
    return value


def write(model: nn.Module, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    owner = read(model, parent)
    if isinstance(owner, tuple | list):
        items = list(owner)
        items[int(name)] = value
        write(model, parent, type(owner)(items))
    elif name == "num_labels" and has_labels(owner):
        names = {index: owner.id2label.get(index, f"LABEL_{index}") for index in range(value)}
        vars(owner).update(id2label=names, label2id={label: index for index, label in names.items()})
    else:
        vars(owner)[name] = value
