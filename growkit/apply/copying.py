"""A copy of a model that shares nothing with it."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from growkit.errors import RequestError, first_line
from growkit.integrations.wrappers import unwrap
from growkit.torch_private import buffers_of, copy_gradient_hooks, parameters_of
from growkit.trace.attributes import ancestors, owners, walk
from growkit.trace.containers import contents
from growkit.trace.lazy import LazyTensor
from growkit.trace.tensors import like, named_tensors

_DEPTH, _LENGTH = 6, 1000


def _is_set(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False


def _inside(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
        return [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [value()] if isinstance(value, weakref.ref) else list(contents(value))


def _reachable(value: Any, seen: set[int], depth: int = _DEPTH) -> Iterator[Any]:
    """The value and all that it leads to, short of the insides of modules."""
    if type(value) not in (int, float, bool, str, type(None)) and id(value) not in seen:
        seen.add(id(value))
        yield value
        if depth and len(items := _inside(value)) < _LENGTH:
            for item in items:
                yield from _reachable(item, seen, depth - 1)


class PartCopier:
    """Copies blocks of one model. A copy shares what its source does, such as a config or a tied weight."""

    def __init__(self, model: nn.Module) -> None:
        self.things: dict[int, Any] = {id(owner.thing): owner.thing for owner in owners(model)}
        # For each module and tensor, the modules that it is registered in.
        self.holders: dict[int, set[int]] = defaultdict(set)
        for _, module in walk(model):
            for thing in _registered(module):
                self.things[id(thing)] = thing
                self.holders[id(thing)].add(id(module))

    def is_models(self, thing: Any) -> bool:
        return id(thing) in self.things

    def copy(self, part: nn.Module, unshared: Iterable[str] = ()) -> nn.Module:
        """Copy a block. The tensors that are named `unshared` are copied even if other blocks use them."""
        own, waiting = {id(part)}, [part]
        while waiting:
            for thing in _registered(waiting.pop()):
                if id(thing) not in own and self.holders[id(thing)] <= own:
                    own.add(id(thing))
                    waiting += [thing] if isinstance(thing, nn.Module) else []
        tensors = named_tensors(part)
        for name in tensors.keys() & unshared:
            own |= {id(tensors[name]), *(id(part.get_submodule(path)) for path in ancestors(name))}
        given = self.things.copy()
        for key in own:
            given.pop(key, None)
        for t in (t for t in tensors.values() if isinstance(t, LazyTensor) and id(t) in own):
            given[id(t)] = t.copied()
        return copy_with(part, {}, given)


def _registered(module: nn.Module) -> list[Any]:
    things = (*parameters_of(module).values(), *buffers_of(module).values(), *module.children())
    return [thing for thing in things if thing is not None]


def copy_with(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], given: Mapping[int, Any] | None = None
) -> nn.Module:
    """A deep copy that takes `tensors` in place of their namesakes, so that each is allocated once.

    `given` has the copies of other objects, by their id. Plain `deepcopy` would leave a closure or a weak
    reference with the original's layers, and refuse an activation.
    """
    current, modules = named_tensors(unwrap(model)), [module for _, module in walk(model)]
    memo: dict[int, Any] = {id(current[name]): like(current[name], data) for name, data in tensors.items()}
    memo |= given or {}
    attributes = [value for module in modules for value in vars(module).values()]
    own = {id(value) for value in (*modules, *current.values())}
    own |= {id(value) for value in attributes if isinstance(value, dict | list | torch.Tensor)}

    def is_own(value: Any) -> bool:
        return any(id(item) in own for item in _reachable(value, set()))

    seen: set[int] = set()
    found = [item for value in attributes if not _is_empty(value) for item in _reachable(value, seen)]
    functions = [item for item in found if isinstance(item, FunctionType) and is_own(item)]
    for item in found:
        if isinstance(item, torch.Tensor) and not item.is_leaf:
            memo[id(item)] = item.detach().clone()
    for function in functions:
        memo[id(function)] = _with_new_cells(function, is_own, memo)
    # A weak reference needs its target before that has been copied.
    targets: dict[int, Any] = {
        id(item): item()
        for item in found
        if isinstance(item, weakref.ref) and id(item()) in own and isinstance(item(), nn.Module)
    }
    shells = {id(module): (module, object.__new__(type(module))) for module in targets.values()}
    memo |= {key: shell for key, (_, shell) in shells.items()}
    memo |= {key: weakref.ref(memo[id(target)]) for key, target in targets.items()}
    try:
        for module, shell in shells.values():
            shell.__setstate__(copy.deepcopy(module.__getstate__(), memo))
        grown = copy.deepcopy(model, memo)
        for function in functions:
            _fill(
                memo[id(function)],
                function,
                lambda value: copy.deepcopy(value, memo) if is_own(value) else value,
            )
    except Exception as error:
        raise RequestError(f"the model can't be copied ({first_line(error)}); pass inplace=True") from error
    for old in current.values():
        copy_gradient_hooks(old, memo.get(id(old), old))
    return grown


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | set) and not value


def _with_new_cells(function: FunctionType, is_own: Any, memo: dict[int, Any]) -> FunctionType:
    """Cells that lead elsewhere stay shared: a hook goes on writing into the user's dictionary."""
    cells = []
    for cell in function.__closure__ or ():
        is_new = _is_set(cell) and is_own(cell.cell_contents)
        cells.append(memo.setdefault(id(cell), CellType()) if is_new else cell)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells))
    twin.__qualname__ = function.__qualname__
    vars(twin).update(vars(function))
    return twin


def _fill(twin: FunctionType, function: FunctionType, copied: Any) -> None:
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = copied(old.cell_contents)
    twin.__defaults__ = function.__defaults__ and tuple(map(copied, function.__defaults__))
    twin.__kwdefaults__ = function.__kwdefaults__ and {
        k: copied(v) for k, v in function.__kwdefaults__.items()
    }
