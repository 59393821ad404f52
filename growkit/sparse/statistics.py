"""Keep BatchNorm's running statistics still, which freezing its parameters does not."""

from typing import Any

from torch import nn


def _use_running_statistics(module: nn.Module, args: Any) -> None:
    module.training = False


def tracking_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "track_running_stats", False) is True]


def freeze_statistics(model: nn.Module) -> None:
    """From now on these layers train as they predict, whatever `model.train()` says."""
    thaw_statistics(model)
    for module in tracking_norms(model):
        module.register_forward_pre_hook(_use_running_statistics)


def thaw_statistics(model: nn.Module) -> None:
    for module in tracking_norms(model):
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _use_running_statistics]:
            del hooks[key]
            module.training = model.training
