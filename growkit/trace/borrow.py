"""Use someone's model for a while and hand it back exactly as it was."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import nn

from growkit.trace.attributes import join, own_items, owners

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers; a shared tensor stands once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def first_names(model: nn.Module) -> dict[str, str]:
    """Every name of every tensor, mapped to the name it has in `named_tensors`."""
    first = {id(tensor): name for name, tensor in named_tensors(model).items()}
    return {
        join(path, name): first[id(tensor)]
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` as the same kind of thing as `old`: a parameter, frozen or not, or a buffer."""
    if not isinstance(old, nn.Parameter) or isinstance(data, nn.Parameter):
        return data
    parameter = nn.Parameter(data, requires_grad=old.requires_grad)
    vars(parameter).update(vars(old))
    return parameter


def swap_tensors(model: nn.Module, replacements: Mapping[str, torch.Tensor]) -> None:
    """Put new tensors in place by name. Shared tensors stay shared."""
    current = named_tensors(model)
    by_id = {id(current[name]): like(current[name], data) for name, data in replacements.items()}
    for module in model.modules():
        registry: dict[str, Any]
        for registry in (module._parameters, module._buffers):
            for name, tensor in list(registry.items()):
                if id(tensor) in by_id:
                    registry[name] = by_id[id(tensor)]
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()


def drop_caches(model: nn.Module) -> None:
    """Some models keep what they derive from their weights in a dictionary, which growth would outdate."""
    for module in model.modules():
        state = vars(module)
        state.update({name: {} for name in state if "cache" in name and _holds_tensors(state[name])})


def _holds_tensors(value: Any) -> bool:
    return type(value) is dict and all(isinstance(item, torch.Tensor) for item in value.values())


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Inside, the model is in eval mode, and its tensors, attributes and children may be replaced.

    On the way out everything returns, with the random number generators. Parameters must not be written
    in place; buffers may be.
    """
    saved = [(vars(owner), dict(vars(owner))) for _, owner in owners(model)]
    tensors = named_tensors(model)
    devices = {tensor.device.index for tensor in tensors.values() if tensor.is_cuda}
    try:
        for module in model.modules():
            state = vars(module)
            for name in _REGISTRIES:
                if isinstance(state[name], dict):
                    state[name] = state[name].copy()
            # A forward pass may fill caches.
            state.update({name: v.copy() for name, v in own_items(module) if type(v) in (dict, list)})
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=sorted(devices)))
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            stack.enter_context(torch.no_grad())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            scripted = [m for m in model.modules() if isinstance(m, torch.jit.ScriptModule)]
            for module in scripted:
                # TorchScript keeps its state outside `__dict__`.
                stack.callback(setattr, module, "training", module.training)
            foreign = {id(buffer) for module in scripted for buffer in module.buffers()}
            swap_tensors(model, {n: b.clone() for n, b in model.named_buffers() if id(b) not in foreign})
            drop_caches(model)
            if any(module.training for module in model.modules()):
                # A model's own `train` may do more than set flags, such as merge weights; it undoes that too.
                stack.callback(model.train)
                model.eval()
            yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)
