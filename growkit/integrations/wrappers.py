"""torch.compile, DataParallel, DistributedDataParallel and FSDP."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from growkit.errors import RequestError
from growkit.integrations.fsdp import VIA_CHECKPOINT
from growkit.torch_private import (
    builtin_comm_hook,
    comm_hooks_of,
    compiled_original,
    is_fsdp_managed,
    rebuild_reducer,
)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return unwrap(model.module)
    inner = compiled_original(model)
    return model if inner is None else unwrap(inner)


def has_adapters(model: nn.Module) -> bool:
    """Whether peft has adapted the model, or a part of it."""
    return any(vars(module).get("peft_config") for module in model.modules())


def copy_in(holder: Any, model: nn.Module, earlier_class: str = "") -> nn.Module:
    """The copy of the model that an average of its weights keeps. It may be of the class before a growth."""
    inner = (getattr(holder, name, None) for name in ("module", "ema", "ema_model"))
    for found in (unwrap(each) for each in (holder, *inner) if isinstance(each, nn.Module)):
        if type(found) is type(model) or type(found).__name__ == earlier_class:
            return found
    raise RequestError(f"{type(holder).__name__} is neither a dict of tensors nor a copy of the model")


def check_unsharded(modules: list[tuple[str, nn.Module]]) -> None:
    """Refuse sharded or offloaded weights. FSDP's may be gathered just now, and look like any others."""
    for path, module in modules:
        if "_hf_hook" in vars(module) and any(parameter.is_meta for parameter in module.parameters()):
            raise RequestError(
                f"accelerate has offloaded the weights of {path or 'the model'}; load it without offloading, "
                "or run `growkit expand` on its folder, which streams shards that don't fit in memory"
            )
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    wrappers = fsdp.FullyShardedDataParallel, fsdp.FSDPModule
    for path, module in modules:
        if isinstance(module, wrappers) or is_fsdp_managed(module):
            raise RequestError(
                f"{path or 'the model'} is sharded by FSDP. Only `grow` and `GrowthSchedule` take such a "
                f"model, whole and under fully_shard; otherwise {VIA_CHECKPOINT}"
            )


def _distributed(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def copy_wrapped(model: nn.Module, copy: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """DistributedDataParallel can be copied only on the default group, and hooks' states often not at all."""
    saved = [(ddp, ddp.process_group, list(comm_hooks_of(ddp))) for ddp in _distributed(model)]
    try:
        for ddp, _, _ in saved:
            ddp.process_group = distributed.group.WORLD
            comm_hooks_of(ddp).clear()
        copied = copy(model)
    finally:
        for ddp, group, hooks in saved:
            ddp.process_group = group
            comm_hooks_of(ddp)[:] = hooks
    for twin, (ddp, group, hooks) in zip(_distributed(copied), saved, strict=True):
        twin.process_group = group
        rebuild_reducer(twin, hooks, builtin_comm_hook(ddp))
    return copied


def refresh_wrappers(model: nn.Module) -> None:
    """DistributedDataParallel's buckets are laid out for the parameters that it first saw."""
    for ddp in _distributed(model):
        hooks = [(hook, _for_new_buckets(state)) for hook, state in comm_hooks_of(ddp)]
        rebuild_reducer(ddp, hooks, builtin_comm_hook(ddp))


def reduce_all_but(model: nn.Module, idle: Collection[nn.Parameter]) -> None:
    """DistributedDataParallel would wait for the gradients of parameters that no pass reaches."""
    hidden = [parameter.requires_grad_(False) for parameter in idle if parameter.requires_grad]
    try:
        refresh_wrappers(model)
    finally:
        for parameter in hidden:
            parameter.requires_grad_()


def _for_new_buckets(state: Any) -> Any:
    """PowerSGD keeps tensors shaped like the buckets, which settle in the first two steps."""
    if not hasattr(state, "start_powerSGD_iter"):
        return state
    fresh = object.__new__(type(state))
    for name in state.__slots__:
        setattr(fresh, name, {} if name.endswith("_dict") else getattr(state, name))
    fresh.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)
    return fresh
