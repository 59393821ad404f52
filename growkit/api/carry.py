"""`carry`: take other tensors through the same growth."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, overload

import torch
from torch import nn

from growkit.apply.averages import grow_average
from growkit.apply.derived import derive, source_from
from growkit.apply.tensors import carry_tensor, old_part
from growkit.errors import RequestError
from growkit.integrations.wrappers import copy_in
from growkit.pipeline.analysis import core_of
from growkit.pipeline.commit import Model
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

    Added layers and blocks get an entry too. Blocks that moved, and experts, get their new names.
    """
    core = core_of(model)
    history = history_of(core)
    if history is None or not history.plans:
        raise RequestError("this model has not been grown; pass the model that grow or expand returned")
    if isinstance(fill, str) and fill != "weights":
        raise RequestError(f'fill must be a number or "weights", not {fill!r}')
    if isinstance(tensors, Mapping):
        return _carried(core, history, tensors, fill)
    name = reduce(lambda name, plan: plan.class_before(name), history.last_growth[::-1], type(core).__name__)
    _grow_copy(copy_in(tensors, core, name), core, history)
    return tensors


@torch.no_grad()
def _grow_copy(copy: nn.Module, model: nn.Module, history: History) -> None:
    plans = history.last_growth
    if (history_of(copy) or History()).last_growth == plans and first_names(copy) == first_names(model):
        raise RequestError("this copy has been through the growth already")
    changes, stored, names = [plan.change for plan in plans], copy.state_dict().keys(), first_names(model)
    # Another class may do without a constant that the old one kept as a buffer.
    old = {n: t for n, t in named_tensors(copy).items() if n in stored or renamed_by(changes, n) in names}
    values = named_tensors(model) | _carried(model, history, old, "weights")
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
        while not _successors(changes, name) & names.keys() and _PREFIX.match(name):
            name = name.partition(".")[2]
        if _successors(changes, name) & names.keys():
            prefix, given[key] = key.removesuffix(name), (name, tensor.detach())
        elif "." in key or tensor.ndim or len(tensors) == 1:
            raise RequestError(f"the model has no parameter or buffer named {key!r}")
        else:
            carried[key] = tensor  # A wrapper's counter, such as n_averaged.
    # Changes know a tied tensor by its first name.
    first = {name: _first_name(changes, names, name) for name, _ in given.values()}
    values = {first[name]: tensor for name, tensor in given.values()}
    carrier = _Carrier(changes, current, values, fill)
    for key, (name, tensor) in given.items():
        if list(tensor.shape) != (expected := carrier.shape(first[name], 0)):
            raise RequestError(f"{key} has shape {list(tensor.shape)}; before the growth it was {expected}")
    for key, (name, tensor) in given.items():
        values[first[name]] = tensor
        for new in sorted(_successors(changes, name)):
            carried[key.removesuffix(name) + new] = carrier.carried(names[new], len(changes))
    added = [name for name, slabs in history.new_slabs(model).items() if not slabs] if given else []
    buffers = dict(model.named_buffers())
    if not buffers.keys().isdisjoint(renamed_by(changes, name) for name in values):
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


def _successors(changes: Sequence[Change], name: str) -> set[str]:
    """The tensors of the grown model that have the entries of an old one."""
    names = {name}
    for change in changes:
        names = {new for old in names for new in change.derived_from(old) or [change.renamed(old)]}
    return names


def _first_name(changes: Sequence[Change], first_names: Mapping[str, str], name: str) -> str:
    first = first_names.get(renamed_by(changes, name))
    return reduce(lambda name, change: change.origin(name), changes[::-1], first) if first else name


class _Carrier:
    """Takes tensors through consecutive changes. A tensor has the name that it has after `count` of them."""

    def __init__(self, changes: Sequence[Change], grown: Tensors, given: Tensors, fill: float | str) -> None:
        self.changes, self.grown, self.given, self.fill = changes, grown, given, fill

    def shape(self, name: str, count: int) -> list[int]:
        if count == len(self.changes):
            return list(self.grown[name].shape)
        change = self.changes[count]
        for derived in change.derived_from(name).values():
            return list(derived.sources[name])
        shape = self.shape(name := change.renamed(name), count + 1)
        for axis in change.tensors[name].axes if name in change.tensors else ():
            shape[axis.axis] = axis.old_size
        return shape

    def weights(self, name: str, count: int) -> torch.Tensor:
        """The model's own tensor as it was then."""
        if count == len(self.changes):
            return self.grown[name].detach()
        change = self.changes[count]
        if derived := change.derived_from(name):
            return source_from(name, derived, {new: self.weights(new, count + 1) for new in derived})
        tensor = self.weights(name := change.renamed(name), count + 1)
        return growth.unscaled(old_part(tensor, growth)) if (growth := change.tensors.get(name)) else tensor

    def carried(self, name: str, count: int) -> torch.Tensor:
        """The given tensor as it is then. Where none was given, the model's own weights stand in."""
        if not count:
            return (self.given[name] if name in self.given else self.weights(name, 0)).clone()
        change, fill = self.changes[count - 1], self.fill
        if derived := change.derived.get(name):
            if not isinstance(fill, str):
                self._require(derived.sources, count - 1)
            sources = {source: self.carried(source, count - 1) for source in derived.sources}
            tensor = derive(derived, sources, as_weights=isinstance(fill, str))
            for axis, start, stop in derived.new if not isinstance(fill, str) else ():
                tensor.narrow(axis, start, stop - start).fill_(float(fill))
            return tensor
        if f"{name}.".startswith(tuple(f"{path}." for path in change.added)):
            return self.weights(name, count)
        before = self.carried(change.origin(name), count - 1)
        if isinstance(fill, str) and name in change.overwritten:
            return self.weights(name, count).to(before, copy=True)
        if (growth := change.tensors.get(name)) is None:
            return before
        if not isinstance(fill, str):
            return carry_tensor(before, growth, fill)
        averages = {name: before}
        if scale := growth.scaled_by:
            averages[scale] = self.carried(change.origin(scale), count - 1)
        return grow_average(name, averages, self.weights(name, count), change)

    def _require(self, names: Iterable[str], count: int) -> None:
        for name in names:
            old = reduce(lambda name, change: change.origin(name), self.changes[:count][::-1], name)
            if old not in self.given and not any(name in change.derived for change in self.changes[:count]):
                raise RequestError(f"the growth joined {old} with other tensors; pass an entry for it too")
