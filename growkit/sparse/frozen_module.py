"""What `freeze_old` leaves on a module. It lies on the module, so that copies and wrappers keep it."""

import weakref
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from growkit.integrations.recomputation import reach_checkpointed_weights
from growkit.sparse.frozen import FrozenEntries
from growkit.sparse.statistics import is_tracking_norm, use_running_statistics
from growkit.torch_private import buffers_of, children_of, remove_forward_hooks

_ATTRIBUTE = "_growkit_frozen"


class FrozenModule:
    """The freezing of one module's own parameters and buffers.

    Args:
        before: For each parameter, how `unfreeze` leaves it.
        frozen: For those that train in part, the entries that don't.
        buffers: The buffers that keep their values.
        guards_children: Its forward pass guards the buffers of its submodules too, which it may update.
    """

    def __init__(
        self,
        module: nn.Module,
        before: Mapping[str, Any],
        frozen: Mapping[str, torch.Tensor],
        buffers: list[str],
        guards_children: bool = False,
    ) -> None:
        self.before, self.buffers, self.guards_children = before, buffers, guards_children
        self.entries = FrozenEntries(module, frozen) if frozen else None
        # For each forward pass under way, the buffers that it has been lent copies of.
        self.lent: list[list[tuple[dict[str, Any], str, torch.Tensor]]] = []
        vars(module)[_ATTRIBUTE] = self
        if is_tracking_norm(module):
            use_running_statistics(module, bool(buffers))
        elif (buffers or guards_children) and not isinstance(module, torch.jit.ScriptModule):
            # In front of spectral norm's own hook.
            module.register_forward_pre_hook(_lend_buffers, prepend=True)
            module.register_forward_hook(_return_buffers, always_call=True)
        _in_use().add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _in_use().add(self)

    @property
    def frozen(self) -> dict[str, torch.Tensor]:
        return {slot.name: ~slot.free for slot in self.entries.slots} if self.entries else {}


def frozen_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module, FrozenModule]]:
    for path, module in model.named_modules():
        if state := vars(module).get(_ATTRIBUTE):
            yield path, module, state


def thaw(model: nn.Module) -> None:
    """Remove the hooks and masks of `freeze_old`. Which parameters need gradients stays as it is."""
    for module in model.modules():
        if (state := vars(module).pop(_ATTRIBUTE, None)) and state.entries:
            state.entries.close()
        remove_forward_hooks(module, (_lend_buffers, _return_buffers))
        if is_tracking_norm(module):
            use_running_statistics(module, False, model.training)


def _lend_buffers(module: nn.Module, args: Any) -> None:
    """Let a forward pass update copies. Writing the old values back after it would upset autograd."""
    state, lent = vars(module)[_ATTRIBUTE], []
    for owner in module.modules() if state.guards_children else [module]:
        if (own := vars(owner).get(_ATTRIBUTE)) and not is_tracking_norm(owner):
            buffers = buffers_of(owner)
            lent += [(buffers, name, buffers[name]) for name in own.buffers if buffers.get(name) is not None]
    for buffers, name, buffer in lent:
        buffers[name] = buffer.clone()
    state.lent.append(lent)


def _return_buffers(module: nn.Module, args: Any, output: Any) -> None:
    state = vars(module)[_ATTRIBUTE]
    for buffers, name, buffer in state.lent.pop() if state.lent else ():
        # One of another shape is a cache that the module has rebuilt, and counts on.
        if buffers.get(name) is not None and buffers[name].shape == buffer.shape:
            buffers[name] = buffer


def _follow_conversion(parent: nn.Module, name: str, new: Any) -> None:
    """A norm that takes another's place and statistics, as SyncBatchNorm does, takes its freezing too."""
    old = children_of(parent).get(name)
    if old is None or new is None or _ATTRIBUTE in vars(new) or not (state := vars(old).get(_ATTRIBUTE)):
        return
    if is_tracking_norm(old) and getattr(new, "running_mean", None) is old.running_mean:
        if state.entries:
            state.entries.close()
        FrozenModule(new, state.before, state.frozen, state.buffers)


@cache
def _in_use() -> weakref.WeakSet[FrozenModule]:
    in_use: weakref.WeakSet[FrozenModule] = weakref.WeakSet()
    register_module_module_registration_hook(_follow_conversion)
    reach_checkpointed_weights(lambda: bool(in_use))
    return in_use
