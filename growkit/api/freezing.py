"""`new_entries` and `freeze_old`: train only what a growth added."""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from growkit.apply.optimizer import keep_only
from growkit.errors import RequestError, some
from growkit.integrations.transformers import folder_of
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import mask_of, read_sidecar
from growkit.sparse.frozen import FrozenEntries
from growkit.sparse.statistics import keep_statistics, tracking_norms

_FROZEN = WeakIdKeyDictionary()


def new_entries(model: nn.Module) -> dict[str, torch.Tensor]:
    """For each parameter, a bool tensor that is true where the model's last growth added an entry."""
    core = core_of(model)
    history = history_of(core) or History()
    slabs = history.new_slabs(core)
    if not slabs and (folder := folder_of(core)):
        slabs = read_sidecar(folder)
    if not slabs:
        raise RequestError(
            "this model has not been grown, or was loaded with no record of it; "
            "pass what expand, deepen or growkit.load returned"
        )
    parameters = dict(core.named_parameters())
    if missing := [name for name in slabs if name not in parameters]:
        raise RequestError(f"the growth added to {some(missing)}, which this model does not have")
    return {name: mask_of(name, parameter, slabs) for name, parameter in parameters.items()}


def freeze_old(model: nn.Module, optimizer: Any = None) -> None:
    """From now on only the entries of `new_entries(model)` change. The others stay bit-identical.

    Wholly old parameters get no gradient, and leave `optimizer` (or a list of them) with their state. Without
    `optimizer`, call this before one is made. Old BatchNorm layers keep their running statistics.
    """
    masks, core = new_entries(model), core_of(model)
    parameters = dict(core.named_parameters())
    trained = {name: parameter for name, parameter in parameters.items() if masks[name].any()}
    if optimizer is not None:
        keep_only(optimizer, parameters, trained, core)
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trained).grad = None
    _FROZEN[core] = FrozenEntries(core, {name: ~masks[name] for name in trained if not masks[name].all()})
    wholly_new = {id(parameter) for name, parameter in trained.items() if masks[name].all()}
    keep_statistics(core, [n for n in tracking_norms(core) if wholly_new.isdisjoint(map(id, n.parameters()))])
