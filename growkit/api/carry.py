"""`carry`: take other tensors through the same growth."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
from torch import nn

from growkit.apply.averages import grow_average
from growkit.apply.tensors import carry_tensor, old_part
from growkit.errors import RequestError
from growkit.integrations.wrappers import copy_in
from growkit.pipeline.analysis import core_of
from growkit.pipeline.growth import Model
from growkit.pipeline.history import History, history_of
from growkit.plan.change import Change, renamed_by
from growkit.store.metadata import Tensors
from growkit.trace.tensors import first_names, named_tensors

# What AveragedModel, timm's averages, DistributedDataParallel and torch.compile put before a name.
_PREFIX = re.compile(r"(module|ema|_orig_mod)\.")


@overload
def carry(model: nn.Module, tensors: Model, fill: float | str = 0) -> Model: ...
@overload
def carry(model: nn.Module, tensors: Mapping[str, torch.Tensor], fill: float | str = 0) -> Tensors: ...
def carry(model: nn.Module, tensors: Any, fill: float | str = 0) -> Any:
    """Take tensors shaped like the parameters (an EMA copy, a Fisher diagonal) through the last growth.

    Args:
        model: The grown model.
        tensors: By parameter or buffer name, in the shapes from before the growth. Or an averaged copy of the
            model, such as an AveragedModel, which is then grown in place and returned.
        fill: A number for the new entries, or "weights" for the grown model's own values, as an EMA needs.

    Added layers and blocks get an entry too, and blocks that moved get their new names.
    """
    core = core_of(model)
    history = history_of(core)
    if history is None or not history.plans:
        raise RequestError("this model has not been grown; pass the model that grow or expand returned")
    if isinstance(fill, str) and fill != "weights":
        raise RequestError(f'fill must be a number or "weights", not {fill!r}')
    if isinstance(tensors, Mapping):
        return _carried(core, history, tensors, fill)
    _grow_copy(copy_in(tensors, core), core, history)
    return tensors


@torch.no_grad()
def _grow_copy(copy: nn.Module, model: nn.Module, history: History) -> None:
    plans = history.last_growth
    if (history_of(copy) or History()).last_growth == plans and first_names(copy) == first_names(model):
        raise RequestError("this copy has been through the growth already")
    values = named_tensors(model) | _carried(model, history, named_tensors(copy), "weights")
    is_frozen = not any(parameter.requires_grad for parameter in copy.parameters())
    for plan in plans:
        own = named_tensors(copy)
        plan.install(copy, {name: carry_tensor(own[name], g) for name, g in plan.change.tensors.items()})
    for name, tensor in named_tensors(copy).items():
        tensor.copy_(values[name])
    if is_frozen:
        copy.requires_grad_(False)
    history.attach(copy)


def _carried(
    model: nn.Module, history: History, tensors: Mapping[str, torch.Tensor], fill: float | str
) -> Tensors:
    changes = [plan.change for plan in history.last_growth]
    names, current = first_names(model), named_tensors(model)
    carried, given, prefix = {}, {}, ""
    for key, tensor in tensors.items():
        name = key
        while renamed_by(changes, name) not in names and _PREFIX.match(name):
            name = name.partition(".")[2]
        if (renamed := renamed_by(changes, name)) in names:
            prefix = key.removesuffix(name)
            given[prefix + renamed] = key, names[renamed], tensor.detach()
        elif "." in key or tensor.ndim or len(tensors) == 1:
            raise RequestError(f"the model has no parameter or buffer named {key!r}")
        else:
            carried[key] = tensor  # A wrapper's counter, such as n_averaged.
    values = {name: tensor for _, name, tensor in given.values()}
    carrier = _Carrier(changes, current, values, fill)
    for new_key, (key, name, tensor) in given.items():
        if list(tensor.shape) != (expected := carrier.old_shape(name)):
            raise RequestError(f"{key} has shape {list(tensor.shape)}; before the growth it was {expected}")
        carried[new_key] = carrier.carried(name, tensor, len(changes))
    added = [name for name, slabs in history.new_slabs(model).items() if not slabs] if given else []
    buffers = dict(model.named_buffers())
    if not buffers.keys().isdisjoint(values):
        modules = [
            renamed_by(changes[n:], path) for n, change in enumerate(changes, 1) for path in change.added
        ]
        inside = tuple(f"{path}." for path in (*modules, *(name.rpartition(".")[0] for name in added)))
        added += [name for name in model.state_dict() if name in buffers and name.startswith(inside)]
    like = next((tensor for tensor in values.values() if tensor.is_floating_point()), None)
    for name in added:
        value = (
            current[name].detach().to(current[name] if like is None or name in buffers else like, copy=True)
        )
        carried.setdefault(prefix + name, value if isinstance(fill, str) else value.fill_(fill))
    return carried


class _Carrier:
    """Takes tensors through consecutive changes. All names are those of the grown model."""

    def __init__(self, changes: Sequence[Change], grown: Tensors, given: Tensors, fill: float | str) -> None:
        self.changes, self.grown, self.given, self.fill = changes, grown, given, fill
        # For each change, its own name for every tensor that it resizes.
        self.resized = [
            {renamed_by(changes[number:], name): name for name in change.tensors}
            for number, change in enumerate(changes, 1)
        ]
        self.overwritten = {
            renamed_by(changes[number:], name)
            for number, change in enumerate(changes, 1)
            for name in change.overwritten
        }

    def old_shape(self, name: str) -> list[int]:
        shape = list(self.grown[name].shape)
        for change, resized in zip(self.changes[::-1], self.resized[::-1], strict=True):
            for axis in change.tensors[resized[name]].axes if name in resized else ():
                shape[axis.axis] = axis.old_size
        return shape

    def weights(self, name: str, count: int) -> torch.Tensor:
        """The model's own tensor as it was after `count` changes."""
        tensor = self.grown[name].detach()
        for change, resized in zip(self.changes[count:][::-1], self.resized[count:][::-1], strict=True):
            if growth := change.tensors.get(resized.get(name, "")):
                tensor = growth.unscaled(old_part(tensor, growth))
        return tensor

    def carried(self, name: str, tensor: torch.Tensor | None, count: int) -> torch.Tensor:
        """The tensor after `count` changes. Where none was given, the model's own stands in."""
        if tensor is None or (isinstance(self.fill, str) and name in self.overwritten):
            weights = self.weights(name, count)
            return weights.to(weights if tensor is None else tensor, copy=True)
        if not count:
            return tensor.clone()
        change, before = self.changes[count - 1], self.carried(name, tensor, count - 1)
        if (own := self.resized[count - 1].get(name)) is None:
            return before
        if not isinstance(self.fill, str):
            return carry_tensor(before, change.tensors[own], self.fill)
        averages = {own: before}
        if scale := change.tensors[own].scaled_by:
            final = renamed_by(self.changes[count:], scale)
            averages[scale] = self.carried(final, self.given.get(final), count - 1)
        return grow_average(own, averages, self.weights(name, count), change)
