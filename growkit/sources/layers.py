"""Standard layers and reparametrisations as JSON, and back. A file can pick only from these."""

import inspect
import re
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from growkit.integrations.libraries import optional
from growkit.torch_private import children_of, parameters_of, pre_hooks_of, pruned_name
from growkit.trace.attributes import walk

_FAMILIES = (
    "activation batchnorm conv dropout flatten instancenorm linear normalization padding pooling sparse"
)
_TORCH = {f"torch.nn.modules.{family}" for family in [*_FAMILIES.split(), "upsampling"]}
_OTHERS = {"DropPath": "timm.layers.drop", "StochasticDepth": "torchvision.ops.stochastic_depth"}
# These don't change what a layer computes in eval mode, or its weights show them.
_FREE_OPTIONS = frozenset(
    """
    inplace momentum track_running_stats sparse scale_grad_by_freq padding_idx bias in_features out_features
    in_channels out_channels num_features num_channels num_embeddings embedding_dim normalized_shape
    """.split()  # noqa: SIM905
)
# Layers that do nothing in eval mode.
_IDLE = "Identity|Dropout|DropPath|StochasticDepth"
_SCALARS = (bool, int, float, str, type(None))


class NotPlain(TypeError):
    """The value has no form in JSON."""


def encode_value(value: Any, depth: int = 6) -> Any:
    if type(value) in _SCALARS:
        return value
    if depth and type(value) in (list, tuple):
        items = [encode_value(item, depth - 1) for item in value]
        return items if type(value) is list else {"tuple": items}
    if depth and type(value) is dict:
        return {"dict": [encode_value(list(item), depth) for item in value.items()]}
    raise NotPlain(type(value).__name__)


def decode_value(data: Any) -> Any:
    if isinstance(data, dict):
        return tuple(decode_value(data["tuple"])) if "tuple" in data else dict(decode_value(data["dict"]))
    return [decode_value(item) for item in data] if isinstance(data, list) else data


def _class_named(name: str) -> Any:
    if name in _OTHERS:
        return getattr(optional(_OTHERS[name]), name)
    kind = vars(nn).get(name)
    is_simple = not name.startswith(("Lazy", "Multihead"))
    return kind if isinstance(kind, type) and kind.__module__ in _TORCH and is_simple else None


def describe(layer: nn.Module) -> dict[str, Any] | None:
    """None for anything but a standard layer or a Sequential of them."""
    kind: Any = parametrize.type_before_parametrizations(layer)
    if kind is nn.Sequential:
        children = {
            name: None if child is None else describe(child) for name, child in children_of(layer).items()
        }
        return {"class": "Sequential", "layers": children} if all(children.values()) else None
    is_other = _OTHERS.get(kind.__name__) == kind.__module__
    if not is_other and (kind.__module__ not in _TORCH or _class_named(kind.__name__) is not kind):
        return None
    names = inspect.signature(kind.__init__).parameters
    try:
        options = {name: encode_value(vars(layer)[name]) for name in names if name in vars(layer)}
    except NotPlain:
        return None
    if "bias" in names:
        options["bias"] = getattr(layer, "bias", None) is not None
    return {"class": kind.__name__, "options": options}


def signatures(model: nn.Module) -> dict[str, str]:
    """Describe, by path, what keys and shapes don't show: layers without weights, and options of layers."""
    found = {
        path: _signature(module) for path, module in walk(model) if path or isinstance(module, nn.Sequential)
    }
    return {path: text for path, text in found.items() if text}


def _signature(layer: nn.Module) -> str | None:
    name = parametrize.type_before_parametrizations(layer).__name__
    if isinstance(layer, nn.Sequential):
        count = sum(_signature(child) != "Identity" for child in layer)
        return f"Sequential({count} layers)" if count else "Identity"
    if re.search(_IDLE, name):
        return "Identity"
    if (description := describe(layer)) is None:
        has_parts = children_of(layer) or layer.state_dict()
        return None if has_parts or name.endswith("Loss") else name
    defaults, options = inspect.signature(type(layer).__init__).parameters, []
    for key, stored in description["options"].items():
        value = decode_value(stored)
        value = value[0] if isinstance(value, list | tuple) and len(set(value)) == 1 else value
        if key not in _FREE_OPTIONS and value != defaults[key].default:
            options.append(f"{key}={value!r}")
    # Trainers swap one kind of batch norm for another.
    return f"{'BatchNorm' if 'BatchNorm' in name else name}({', '.join(options)})"


def other_signatures(model: nn.Module, stored: dict[str, Any]) -> list[str]:
    """Name the places where the model is known to have another layer than the one that was saved."""
    own, modules = signatures(model), dict(walk(model))
    return [
        f"{path or 'the model'} is {own[path]}, and the file's is {saved!s:.100}"
        for path, saved in stored.items()
        # Version 2 stored the names of classes alone.
        if path in own and saved not in (own[path], type(modules[path]).__name__)
        if not (own[path] == "Identity" and re.search(_IDLE, str(saved)))
    ]


def make(description: dict[str, Any]) -> nn.Module:
    """On the meta device."""
    if description["class"] == "Sequential":
        return nn.Sequential(OrderedDict((name, make(part)) for name, part in description["layers"].items()))
    if (kind := _class_named(description["class"])) is None or "device" in description["options"]:
        raise ValueError(f"{description['class']!r:.60} is not a layer that a file may name")
    with torch.device("meta"):
        return kind(**{name: decode_value(value) for name, value in description["options"].items()})


def reparametrisations(layer: Any) -> dict[str, list[Any]]:
    """By the name of the derived tensor: its kind, and for a norm its axis."""
    found: dict[str, list[Any]] = {}
    for hook in pre_hooks_of(layer).values():
        if isinstance(hook, prune.BasePruningMethod):
            found[pruned_name(hook)] = ["prune", None]
        elif isinstance(hook, WeightNorm | SpectralNorm):
            found[hook.name] = ["weight_norm" if isinstance(hook, WeightNorm) else "spectral_norm", hook.dim]
    for name, chain in children_of(layer).get("parametrizations", {}).items():
        kind = {"_WeightNorm": "weight_norm", "_SpectralNorm": "spectral_norm"}.get(type(chain[0]).__name__)
        found[name] = (
            [f"parametrizations.{kind}", chain[0].dim] if kind and len(chain) == 1 else ["other", None]
        )
    return found


def reparametrise(layer: nn.Module, name: str, kind: str, axis: int | None) -> None:
    ways: dict[str, Any] = {
        "prune": lambda layer, name, dim: prune.identity(layer, name),
        "weight_norm": nn.utils.weight_norm,
        "spectral_norm": nn.utils.spectral_norm,
        "parametrizations.weight_norm": parametrizations.weight_norm,
        "parametrizations.spectral_norm": parametrizations.spectral_norm,
    }
    if parameters_of(layer).get(name) is None:
        raise ValueError(f"{name!r:.60} is not a parameter of a {type(layer).__name__}")
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.random.fork_rng(devices=[]):
        ways[kind](layer, name, dim=axis)
