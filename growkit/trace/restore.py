"""Use someone's model for a while and hand it back exactly as it was."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import is_
from typing import Any

import numpy
import torch
from torch import nn

from growkit.torch_private import buffers_of, copy_registries, may_have_compiled
from growkit.trace.attributes import Owner, owners
from growkit.trace.code import per_class
from growkit.trace.containers import is_record

_SCALARS = frozenset({int, float, bool, str, type(None)})
# Deeper or longer than this lies data, and not a model's state.
_DEPTH, _LENGTH = 4, 1000


@per_class
def _caches_of(kind: Any) -> tuple[list[str], list[Any]]:
    """The names of a class's cached properties, and its cached methods."""
    members = [item for base in kind.__mro__ if base not in nn.Module.__mro__ for item in vars(base).items()]
    functions = [getattr(member, "fget", getattr(member, "__func__", member)) for _, member in members]
    properties = [name for name, member in members if isinstance(member, cached_property)]
    return properties, [function for function in functions if hasattr(type(function), "cache_clear")]


def drop_caches(found: list[Owner]) -> None:
    """Forget the cached properties, methods and tensors of these owners, which growth would outdate."""
    for _, owner, items in found:
        properties, methods = _caches_of(type(owner))
        for name in properties:
            vars(owner).pop(name, None)
        for method in methods:
            method.cache_clear()
        for name, value in items:
            if type(value) is dict and "cache" in name and all(map(torch.is_tensor, value.values())):
                vars(owner)[name] = {}


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _snapshot(value: Any, saved: dict[int, tuple[Any, list[Any]]], depth: int = _DEPTH) -> None:
    """Note what is in a container or a plain object, and in those inside it."""
    if not isinstance(value, dict | list | set | deque | tuple):
        if not is_record(value) or not hasattr(value, "__dict__") or not _is_state(value):
            return
        value = vars(value)
    if id(value) not in saved:
        items = _items(value)
        saved[id(value)] = value, items
        for item in items if depth and len(items) < _LENGTH else ():
            if type(item) not in _SCALARS:
                _snapshot(item, saved, depth - 1)


def _is_state(record: Any) -> bool:
    """Whether an object is the model's to restore. Loggers and queues are shared with other threads."""
    return type(record).__module__.partition(".")[0] not in (
        "logging",
        "threading",
        "queue",
        "multiprocessing",
        "lightning",
    )


def _refill(container: Any, items: list[Any]) -> None:
    """Put a container's items back, in place, since a hook may share the container with its module."""
    if len(now := _items(container)) == len(items) and all(map(is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _detach(found: list[Owner], saved: dict[int, tuple[Any, list[Any]]]) -> None:
    """Give each module registries and buffers of its own, which it may then change freely."""
    clones: dict[int, torch.Tensor] = {}
    owned = {id(owner.thing) for owner in found}

    def cloned(tensor: torch.Tensor) -> torch.Tensor:
        return clones[id(tensor)] if id(tensor) in clones else clones.setdefault(id(tensor), tensor.clone())

    for _, module, items in found:
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if isinstance(module, nn.Module):
            copy_registries(module)
            for name, buffer in buffers_of(module).items():
                if buffer is not None:
                    buffers_of(module)[name] = cloned(buffer)
        for name, value in items:
            if type(value) is torch.Tensor and not value.requires_grad:
                vars(module)[name] = cloned(value)
            elif type(value) not in _SCALARS and type(value) is not tuple and id(value) not in owned:
                _snapshot(value, saved)


@contextmanager
def restoring(model: nn.Module, walked: list[tuple[str, nn.Module]] | None = None) -> Iterator[list[Owner]]:
    """Inside, the model is in eval mode, and its tensors, attributes, children and class may be replaced.

    On the way out everything returns, with the random number generators. Parameters must not be written
    in place; buffers may be. `walked` are the model's modules, if the caller has them.
    """
    found = owners(model, walked)
    states = [(state := vars(owner.thing), state.copy()) for owner in found]
    classes = [(owner.thing, type(owner.thing)) for owner in found]
    # The states are put back by themselves.
    containers: dict[int, tuple[Any, list[Any]]] = {id(state): ((), []) for state, _ in states}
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
            _detach(found, containers)
            drop_caches(found)
            if any(module.training for module in modules):
                # A model's own `train` may do more than set flags, such as merge weights; it undoes that too.
                stack.callback(model.train)
                model.eval()
            yield found
    finally:
        for thing, kind in classes:
            if type(thing) is not kind:
                object.__setattr__(thing, "__class__", kind)
        for state, before in states:
            state.clear()
            state.update(before)
        for container, items in containers.values():
            if not isinstance(container, tuple):
                _refill(container, items)
        for kind in {type(module) for module in modules}:
            for method in _caches_of(kind)[1]:
                method.cache_clear()
        for module in modules:
            if isinstance(module, nn.RNNBase):
                # cuDNN may have moved some of its weights into one buffer with their stand-ins.
                module.flatten_parameters()
