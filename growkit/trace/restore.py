"""Use someone's model for a while and hand it back exactly as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy
import torch
from torch import nn

from growkit.torch_private import buffers_of, copy_registries, may_have_compiled
from growkit.trace.attributes import Owner, owners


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
            copy_registries(module)
            for name, buffer in buffers_of(module).items():
                if buffer is not None:
                    if id(buffer) not in clones:
                        clones[id(buffer)] = buffer.clone()
                    buffers_of(module)[name] = clones[id(buffer)]
            for name, value in items:
                if type(value) is dict or type(value) is list:
                    state[name] = value.copy()


@contextmanager
def restoring(model: nn.Module) -> Iterator[list[Owner]]:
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
            if may_have_compiled():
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
