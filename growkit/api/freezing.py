"""`new_entries` and `freeze_old`: train only what a growth added."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from growkit.apply.optimizer import keep_only
from growkit.errors import RequestError, some
from growkit.integrations.transformers import folder_of
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import mask_of, read_sidecar
from growkit.sparse.statistics import keep_statistics, tracking_norms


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


class _OldEntries:
    """Those of a parameter that has new ones too. They follow it to another device or dtype."""

    def __init__(self, parameter: nn.Parameter, is_new: torch.Tensor) -> None:
        self.is_new, self.values = is_new, parameter.detach().clone()
        self.hook = parameter.register_post_accumulate_grad_hook(self._mask_gradient)

    def _mask_gradient(self, parameter: torch.Tensor) -> None:
        """So that clipping sees only what is trained."""
        self.is_new = self.is_new.to(parameter.device)
        if parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad.masked_fill_(~self.is_new, 0)

    def put_back(self, parameter: nn.Parameter) -> None:
        """Weight decay, momentum and Muon's orthogonalisation move entries that have no gradient."""
        self.is_new, self.values = self.is_new.to(parameter.device), self.values.to(parameter)
        torch.where(self.is_new, parameter.detach(), self.values, out=parameter.detach())


_FROZEN = WeakIdKeyDictionary()


@cache
def _watch_optimizers() -> None:
    """All of them, since Trainer and Lightning make theirs later."""

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups if _FROZEN else ():
            for parameter in group["params"]:
                if old := _FROZEN.get(parameter):
                    old.put_back(parameter)

    register_optimizer_step_post_hook(after_step)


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
        if earlier := _FROZEN.pop(parameter, None):
            earlier.hook.remove()
        if name in trained and not masks[name].all():
            _FROZEN[parameter] = _OldEntries(parameter, masks[name])
    wholly_new = {id(parameter) for name, parameter in trained.items() if masks[name].all()}
    keep_statistics(core, [n for n in tracking_norms(core) if wholly_new.isdisjoint(map(id, n.parameters()))])
    _watch_optimizers()
