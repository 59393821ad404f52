"""peft's adapters, whose configs and files name layers by their numbers."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from growkit.integrations.libraries import is_from
from growkit.torch_private import load_pre_hooks_of

RENUMBERED = (
    "old blocks have new numbers, so an adapter that was trained before does not fit a saved copy; "
    'grow the model with its adapter, or add the blocks with where="end"'
)


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {
        path: layer
        for path, layer in model.named_modules()
        if is_from(layer, "peft")
        and hasattr(layer, "base_layer")
        and "adapter_layer_names" in dir(type(layer))
    }


def has_any(model: nn.Module) -> bool:
    return bool(_adapted(model))


def rank_axes(modules: list[tuple[str, Any]]) -> Iterator[tuple[str, int]]:
    """The tensors and axes whose size is a rank that an adapter's config states."""
    for path, layer in modules:
        if is_from(layer, "peft") and "lora_A" in dict(layer.named_children()):
            yield from ((f"{path}.lora_A.{name}.weight", 0) for name in layer.lora_A)
            yield from ((f"{path}.lora_embedding_A.{name}", 0) for name in layer.lora_embedding_A)


def follow_layers(model: nn.Module) -> None:
    """Make each adapter's config name the layers that have it, if it names any by number."""
    # peft's wrappers share one dictionary of configs with the model inside, whose names count.
    homes = {
        id(configs): (configs, part) for part in model.modules() if (configs := vars(part).get("peft_config"))
    }
    for configs, part in homes.values():
        layers = _adapted(part)
        for name, config in configs.items():
            own = {path: layer for path, layer in layers.items() if _has(layer, name)}
            configs[name] = _restated(config, name, own) if own else config


def _has(layer: Any, adapter: str) -> bool:
    return any(adapter in getattr(layer, table) for table in layer.adapter_layer_names)


def _restated(config: Any, name: str, layers: Mapping[str, Any]) -> Any:
    config = copy.copy(config)

    def has_numbers(field: str) -> bool:
        return bool(re.search(r"\d", str(getattr(config, field, None) or "")))

    if getattr(config, "layers_to_transform", None) not in (None, []) and not has_numbers("target_modules"):
        config.layers_to_transform = sorted({int(re.findall(r"\.(\d+)\.", f".{path}")[0]) for path in layers})
    if has_numbers("target_modules") or has_numbers("exclude_modules"):
        config.target_modules, config.exclude_modules = set(layers), None
        config.layers_to_transform = config.layers_pattern = None
    for field, table in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
        if any(re.search(r"\d", key) for key in getattr(config, field, None) or ()):
            values = {path: getattr(layer, table)[name] for path, layer in layers.items()}
            setattr(config, field, {path: n for path, n in values.items() if n != getattr(config, table)})
    return config


class _EarlierAdapters:
    """A hook before `load_state_dict`, which gives an adapter of an earlier depth the blocks' new numbers."""

    def __init__(self, places: dict[int, list[int]]) -> None:
        # For each depth that the list has had, where the blocks of that time are now.
        self.places = places

    def __call__(self, blocks: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = {key: key.removeprefix(prefix).partition(".") for key in state if key.startswith(prefix)}
        numbers = {number for number, _, _ in keys.values()}
        if len(numbers) not in self.places or numbers != set(map(str, range(len(numbers)))):
            return
        # A part of today's weights, or of today's adapter, may happen to end at that block too.
        last = list(blocks.children())[-1]
        adapted = tuple(
            f"{path}.{table}."
            for path, layer in _adapted(last).items()
            for table in layer.adapter_layer_names
        )
        if any(
            rest.startswith(adapted) and rest in last.state_dict() for _, _, rest in keys.values()
        ) and not any(".base_layer." in key for key in keys):
            places = self.places[len(numbers)]
            state.update(
                {
                    f"{prefix}{places[int(number)]}.{rest}": state.pop(key)
                    for key, (number, _, rest) in keys.items()
                }
            )

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce__(self) -> Any:
        # A pickled model has to open without growkit, so it gets a function that does nothing.
        return getattr, ("", "format")


def accept_earlier_adapters(blocks: nn.Module, order: Sequence[int]) -> None:
    """Let a list that now has the old blocks `order`, or their copies, load adapters from before."""
    hooks, places = load_pre_hooks_of(blocks), {max(order) + 1: list(range(max(order) + 1))}
    for key, wrapped in list(hooks.items()):
        if isinstance(hook := getattr(wrapped, "hook", None), _EarlierAdapters):
            places |= hook.places
            del hooks[key]
    places = {depth: [order.index(old) for old in earlier] for depth, earlier in places.items()}
    if any(now != list(range(depth)) for depth, now in places.items()):
        blocks.register_load_state_dict_pre_hook(_EarlierAdapters(places))
