"""`carry`: other tensors through the same growth."""

import re
from collections.abc import Mapping
from typing import Any, overload

import torch
from torch import nn

from growkit.apply.averages import grow_average
from growkit.apply.tensors import old_part
from growkit.errors import RequestError
from growkit.integrations.wrappers import copy_in
from growkit.pipeline.analysis import core_of
from growkit.pipeline.growth import Model
from growkit.pipeline.history import History, history_of
from growkit.plan.resizing import TensorGrowth
from growkit.steps import Step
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
    if history is None or not history.steps:
        raise RequestError("this model has not been grown; pass the model that expand or deepen returned")
    if isinstance(fill, str) and fill != "weights":
        raise RequestError(f'fill must be a number or "weights", not {fill!r}')
    if isinstance(tensors, Mapping):
        return _carried(core, history.steps[-1], tensors, fill)
    _grow_copy(copy_in(tensors, core), core, history)
    return tensors


def _grow_copy(copy: nn.Module, model: nn.Module, history: History) -> None:
    step = history.steps[-1]
    if (history_of(copy) or History()).steps[-1:] == (step,) and first_names(copy) == first_names(model):
        raise RequestError("this copy has been through the growth already")
    carried = _carried(model, step, named_tensors(copy), "weights")
    is_frozen = not any(parameter.requires_grad for parameter in copy.parameters())
    step.install(copy, {name: carried[name] for name in step.tensors})
    with torch.no_grad():
        for name, parameter in step.added_parameters(copy).items():
            parameter.copy_(carried[name]).requires_grad_(not is_frozen)
    history.attach(copy)


def _carried(model: nn.Module, step: Step, tensors: Mapping[str, torch.Tensor], fill: float | str) -> Tensors:
    names, current = first_names(model), named_tensors(model)
    carried, own, keys, prefix = {}, {}, {}, ""
    for key, tensor in tensors.items():
        name = key
        while step.renamed(name) not in names and _PREFIX.match(name):
            name = name.partition(".")[2]
        if (renamed := step.renamed(name)) in names:
            prefix = key.removesuffix(name)
            own[key], keys[key] = names[renamed], prefix + renamed
        elif "." in key or tensor.ndim or len(tensors) == 1:
            raise RequestError(f"the model has no parameter or buffer named {key!r}")
        else:
            carried[key] = tensor  # A wrapper's counter, such as n_averaged.
    for key, name in own.items():
        sizes = {axis.axis: axis.old_size for axis in step.tensors.get(name, TensorGrowth()).axes}
        expected = [sizes.get(axis, size) for axis, size in enumerate(current[name].shape)]
        if list(tensors[key].shape) != expected:
            raise RequestError(
                f"{key} has shape {list(tensors[key].shape)}; before the growth it was {expected}"
            )
    given = {name: tensors[key].detach() for key, name in own.items()}
    for key, name in own.items():
        if not isinstance(fill, str):
            carried[keys[key]] = step.carry(name, tensors[key], fill)
        elif name in step.overwritten():
            carried[keys[key]] = current[name].detach().to(given[name], copy=True)
        elif name not in step.tensors:
            carried[keys[key]] = given[name].clone()
        else:
            if (scale := step.tensors[name].scaled_by) and scale not in given:
                given[scale] = old_part(current[scale].detach(), step.tensors[scale])
            carried[keys[key]] = grow_average(name, given, current[name], step)
    for name, parameter in step.added_parameters(model).items() if own else ():
        like = next((tensor for tensor in given.values() if tensor.is_floating_point()), parameter)
        value = parameter.detach().to(like, copy=True)
        carried.setdefault(prefix + name, value if isinstance(fill, str) else value.fill_(fill))
    buffers, added = dict(model.named_buffers()), tuple(f"{path}." for path in step.added(model))
    for name in model.state_dict() if not buffers.keys().isdisjoint(given) else ():
        if name in buffers and name.startswith(added):
            value = buffers[name].clone()
            carried.setdefault(prefix + name, value if isinstance(fill, str) else value.fill_(fill))
    return carried
