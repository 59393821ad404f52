"""Use someone's model for a while and hand it back exactly as it was."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import nn

from growkit.trace import deferred
from growkit.trace.attributes import Owner, join, owners, walk
from growkit.trace.deferred import Deferred

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers; a shared tensor stands once, under its first name."""
    modules = walk(model)
    return tensors_in(modules, "_parameters") | tensors_in(modules, "_buffers")


def tensors_in(modules: list[tuple[str, Any]], registry: str) -> dict[str, torch.Tensor]:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, tensor in vars(module)[registry].items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = f"{path}.{name}" if path else name, tensor
    return dict(found.values())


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
    if not isinstance(old, nn.Parameter) or isinstance(data, nn.Parameter | Deferred):
        return data
    parameter = nn.Parameter(data, requires_grad=old.requires_grad)
    vars(parameter).update(vars(old))
    return parameter


def swap_tensors(model: nn.Module, replacements: Mapping[str, torch.Tensor]) -> None:
    """Put new tensors in place by name. Shared tensors stay shared."""
    current = named_tensors(model)
    by_id = {id(current[name]): like(current[name], data) for name, data in replacements.items()}
    for _, module in walk(model):
        registry: dict[str, Any]
        for registry in (module._parameters, module._buffers):
            for name, tensor in list(registry.items()):
                if id(tensor) in by_id:
                    registry[name] = by_id[id(tensor)]  # type: ignore[assignment]
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()


def defer_large(model: nn.Module) -> None:
    """From here on, whatever is derived from a borrowed model's large weights is made when it is used."""
    # These keep references of their own to their weights.
    bound = (nn.RNNBase, torch.jit.ScriptModule)
    kept = {id(p) for module in model.modules() if isinstance(module, bound) for p in module.parameters()}
    large = {n: p for n, p in model.named_parameters() if p.numel() >= deferred.LARGE and id(p) not in kept}
    swap_tensors(
        model, {name: Deferred.of(p.shape, p.dtype, p.device, p.detach) for name, p in large.items()}
    )


def drop_caches(found: list[Owner]) -> None:
    """Some models keep what they derive from their weights in a dictionary, which growth would outdate."""
    for _, owner, items in found:
        for name, value in items:
            if type(value) is dict and "cache" in name and all(map(torch.is_tensor, value.values())):
                vars(owner)[name] = {}


def _detach(found: list[Owner]) -> None:
    """Give each module containers and buffers of its own, which it may then change freely."""
    clones: dict[int, torch.Tensor] = {}
    for _, module, items in found:
        if isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule):
            state = vars(module)
            for name in _REGISTRIES:
                state[name] = state[name].copy()
            for name, buffer in state["_buffers"].items():
                if buffer is not None:
                    if id(buffer) not in clones:
                        clones[id(buffer)] = buffer.clone()
                    state["_buffers"][name] = clones[id(buffer)]
            for name, value in items:
                if type(value) is dict or type(value) is list:
                    state[name] = value.copy()


@contextmanager
def borrowed(model: nn.Module) -> Iterator[list[Owner]]:
    """Inside, the model is in eval mode, and its tensors, attributes and children may be replaced.

    On the way out everything returns, with the random number generators. Parameters must not be written
    in place; buffers may be.
    """
    found = owners(model)
    saved = [(state := vars(owner.thing), state.copy()) for owner in found]
    modules = [owner.thing for owner in found if isinstance(owner.thing, nn.Module)]
    devices = {p.device.index for p in model.parameters() if p.is_cuda} if torch.cuda.is_initialized() else ()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=sorted(devices)))
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            stack.enter_context(torch.no_grad())
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in modules:
                if isinstance(module, torch.jit.ScriptModule):
                    # TorchScript keeps its state outside `__dict__`.
                    stack.callback(setattr, module, "training", module.training)
            _detach(found)
            drop_caches(found)
            if any(module.training for module in modules):
                # A model's own `train` may do more than set flags, such as merge weights; it undoes that too.
                stack.callback(model.train)
                model.eval()
            yield found
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)
