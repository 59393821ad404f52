"""What was done to a model besides growth: a new head, a removed layer, another dropout rate.

Each edit states how a part is in the end, so it holds whether it was made before, between or after the steps.
"""

from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from growkit.sources import layers
from growkit.store.metadata import Tensors
from growkit.torch_private import children_of, parameters_of
from growkit.trace import attributes
from growkit.trace.tensors import count_parameters


class Edits(BaseModel, extra="forbid"):
    # By path: a standard layer's description, or None for one that was removed.
    layers: dict[str, dict[str, Any] | None] = {}
    # By a derived tensor's name: its kind and axis.
    reparametrised: dict[str, list[Any]] = {}
    # Tensors of another shape or tie: the name under which the file has each.
    tensors: dict[str, str] = {}
    settings: dict[str, Any] = {}
    # Tensors and attributes for which the steps may not fit, and layers that have lost what a step added.
    outdated: list[str] = []

    def encode(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def excuses(self, name: str) -> bool:
        """Whether an edit decides this tensor or attribute, so that a step's word on it doesn't count."""
        is_stated = name in self.outdated or name in self.tensors or name in self.settings
        return is_stated or name.startswith(tuple(f"{path}." for path in self.layers))


def module_at(model: nn.Module, path: str) -> nn.Module | None:
    found: Any = model
    for name in path.split(".") if path else ():
        found = None if found is None else children_of(found).get(name)
    return found


def apply_early(model: nn.Module, edits: Edits, limit: int) -> None:
    """Layers with weights go in before the steps too, which may have added something to them."""
    for path, description in edits.layers.items():
        has_place = module_at(model, path.rpartition(".")[0]) is not None
        if has_place and description and count_parameters(layers.make(description)):
            _replace(model, path, description, limit)


def apply_late(model: nn.Module, edits: Edits, stored: Tensors, limit: int) -> None:
    for path, description in edits.layers.items():
        _replace(model, path, description, limit)
    for name, (kind, axis) in edits.reparametrised.items():
        path, _, leaf = name.rpartition(".")
        if leaf not in layers.reparametrisations(layer := model.get_submodule(path)):
            layers.reparametrise(layer, leaf, kind, axis)
    # Those that others are tied to come first.
    for name, first in sorted(edits.tensors.items(), key=lambda item: item[0] != item[1]):
        _retie(model, name, first, stored)
    numbers = attributes.numbers(model) if edits.settings else {}
    for path, data in edits.settings.items():
        value, (owner, _, name) = layers.decode_value(data), path.rpartition(".")
        if name.isdecimal() and path in numbers and type(value) is int:
            attributes.write(model, path, value)
            continue
        state = vars(attributes.read(model, owner))
        if not is_setting(name):
            raise ValueError(f"{path!r:.100} is not a setting")
        layers.encode_value(state[name])  # It has to be there already, as plain data.
        state[name] = value


def is_setting(name: str) -> bool:
    # The others say how the model is being run, or where it came from.
    return not name.startswith("_") and name not in ("training", "gradient_checkpointing", "name_or_path")


def _replace(model: nn.Module, path: str, description: dict[str, Any] | None, limit: int) -> None:
    above, _, name = path.rpartition(".")
    parent, current = model.get_submodule(above), module_at(model, path)
    if description is None:
        if current is not None:
            delattr(parent, name)
            if not isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
                setattr(parent, name, None)
        return
    if current is not None and layers.describe(current) == description:
        return
    if not is_setting(name) or (current is None and getattr(parent, name, None) is not None):
        raise ValueError(f"{path!r:.100} is no place for a layer")
    layer = layers.make(description)
    if sum(tensor.numel() for tensor in layer.state_dict().values()) > limit:
        raise ValueError(f"{path!r:.100} would be larger than the file")
    device = next(model.parameters(), torch.empty(0)).device
    setattr(parent, name, layer.to_empty(device=device).train(parent.training))


def _retie(model: nn.Module, name: str, first: str, stored: Tensors) -> None:
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    is_parameter = leaf in parameters_of(layer)
    get = model.get_parameter if is_parameter else model.get_buffer
    if name != first:
        new = get(first)
    else:
        old = get(name)
        new = old.new_zeros(stored[name].shape)
        new = nn.Parameter(new, old.requires_grad) if is_parameter else new
    setattr(layer, leaf, new)
