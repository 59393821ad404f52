"""torch.compile, DataParallel and DistributedDataParallel."""

from torch import nn

from growkit.torch_private import compiled_original


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = compiled_original(model)
    return model if inner is None else unwrap(inner)


def refresh_wrappers(model: nn.Module) -> None:
    """DistributedDataParallel's buckets are laid out for the parameters that it first saw."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            state = module.__getstate__()
            del module.reducer
            module.__setstate__(state)
