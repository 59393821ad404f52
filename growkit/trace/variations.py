"""Paths that differ from a given one in one thing: an argument, an attribute, a branch or a size."""

import inspect
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from growkit.trace.branches import Branch
from growkit.trace.code import compared_constants, has_users_code, words_of
from growkit.trace.example import Example
from growkit.trace.graph import Trace
from growkit.trace.guesses import optional_tensors
from growkit.trace.paths import Override, Path, PathKind
from growkit.trace.sizes import Attribute, AxisOf

_LONGEST = 4096
_MOST_BRANCHES = 16
_CONTEXT = "encoder_hidden_states"
# The branches that a path took, each with the module that took it.
Branches = list[tuple[Branch, str]]


def in_training(path: Path) -> Path:
    """Return the same path in train mode."""
    kind = PathKind.TRAINING if path.kind is PathKind.GIVEN else path.kind
    return replace(path, kind=kind, label=f"{path.label} in train mode", training=True)


def _varied(path: Path, what: str, **changes: Any) -> Path:
    kind = PathKind.VARIED if path.kind in (PathKind.GIVEN, PathKind.TRAINING) else path.kind
    return replace(
        path,
        kind=kind,
        label=f"{path.label} {'and' if ' with ' in path.label else 'with'} {what}",
        vocabularies={},
        **changes,
    )


def _containers(module: nn.Module) -> list[Any]:
    return [
        m
        for m in module.modules()
        if isinstance(m, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    ]


def _alternatives(module: nn.Module, value: Any, is_searching: bool) -> list[Any]:
    """List other values to try in place of `value`. Keys of containers count only in a search for layers."""
    if isinstance(value, bool):
        return [not value]
    containers = _containers(module) if is_searching else []
    constants = compared_constants(module)
    texts = [key for container in containers for key in getattr(container, "keys", tuple)()]
    texts += [*(constant for constant in constants if isinstance(constant, str)), ""]
    numbers = [*range(max([2, *map(len, containers)]))]
    numbers += [
        n + step for n in constants if not isinstance(n, str) and abs(n) <= _LONGEST for step in (0, 1, -1)
    ]
    if isinstance(value, torch.Tensor):
        is_index = is_searching and not value.is_floating_point() and value.ndim < 2
        return [torch.full_like(value, number) for number in dict.fromkeys(numbers)] if is_index else []
    options: list[Any] = (
        texts if isinstance(value, str) else numbers if isinstance(value, int | float) else []
    )
    options = [*numbers, *texts] if value is None and is_searching else options
    return [option for option in dict.fromkeys(options) if option != value]


def _arguments(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str | int, Any]:
    """Return what a call passes, by position or keyword, and the defaults of what it leaves out."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    left_out = [p for i, p in enumerate(parameters) if i >= len(args) or p.kind is p.KEYWORD_ONLY]
    defaults: dict[str | int, Any] = {p.name: p.default for p in left_out if p.default is not p.empty}
    return dict([*enumerate(args), *defaults.items(), *kwargs.items()])


def _with_argument(path: Path, name: str | int, value: Any) -> Path:
    args, kwargs = list(path.example.args), dict(path.example.kwargs)
    if isinstance(name, int):
        args[name] = value
    else:
        kwargs[name] = value
    shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    return _varied(path, f"{shown} as argument {name!r}", example=Example(tuple(args), kwargs))


def _other_attributes(
    path: Path, names: tuple[str, ...], module: nn.Module, is_searching: bool
) -> Iterator[Path]:
    words = words_of(module) - {"training"}
    for key, value in list(vars(module).items()):
        # A number is more likely a size than a choice, unless it is small.
        if key in words and (
            isinstance(value, bool | str) or (type(value) in (int, float) and 0 <= value < 3)
        ):
            for other in _alternatives(module, value, is_searching):
                yield _varied(path, f"{key}={other!r}", attribute=Override(names, key, other))


def plain_variations(trace: Trace, path: Path) -> Iterator[Path]:
    """Yield other ways through the user's own code, whether or not they use other layers."""
    modules = dict(trace.modules)
    if has_users_code(model := modules[""]) and path.example.method == "forward":
        for name, value in _arguments(model, path.example.args, path.example.kwargs).items():
            yield from (_with_argument(path, name, other) for other in _alternatives(model, value, False))
        yield from _other_attributes(path, ("",), model, False)
    for old, new in _other_sizes(trace, path, modules):
        example = path.example.map(partial(resized, sizes={old: new}))
        yield _varied(path, f"inputs of size {new}", example=example)


def other_branches(trace: Trace, path: Path, branches: Branches) -> Iterator[list[Path]]:
    """For each branch in the user's code, yield paths that go the other way: always, or else once."""
    modules = dict(trace.modules)
    own = {
        (taken.site, taken.outcome): taken for taken, name in branches[::-1] if has_users_code(modules[name])
    }
    for site, outcome, first in [*own.values()][::-1][:_MOST_BRANCHES]:
        others = (Branch(site, not outcome, visit) for visit in (None, first))
        yield [_varied(path, "another branch taken", branch=other) for other in others]


def optional_arguments(trace: Trace, path: Path) -> Iterator[Iterator[Path]]:
    """For each argument of the user's forward pass that is None, yield calls that pass a tensor."""
    model = trace.modules[0][1]
    if has_users_code(model) and path.example.method == "forward":
        for name, value in _arguments(model, path.example.args, path.example.kwargs).items():
            if value is None:
                yield map(partial(_with_argument, path, name), optional_tensors(trace, ""))


def with_contexts(trace: Trace, path: Path) -> Iterator[Path]:
    """Yield calls that pass a library's model a sequence to attend to, for its idle cross-attention."""
    model, example = trace.modules[0][1], path.example
    is_librarys = not has_users_code(model) and example.method == "forward"
    if is_librarys and _arguments(model, example.args, example.kwargs).get(_CONTEXT, True) is None:
        sequences = (t for t in optional_tensors(trace, "") if t.ndim == 3 and t.is_floating_point())
        yield from (_with_argument(path, _CONTEXT, tensor) for tensor in islice(sequences, 2))


def resized(tensor: torch.Tensor, sizes: dict[int, int], axes: Sequence[int] | None = None) -> torch.Tensor:
    """Cut or repeat those of the axes whose size is listed."""
    for axis in range(tensor.ndim) if axes is None else axes:
        if (old := tensor.shape[axis]) in sizes and old:
            tensor = tensor.index_select(axis, torch.arange(sizes[old], device=tensor.device) % old)
    return tensor


def _other_sizes(trace: Trace, path: Path, modules: dict[str, nn.Module]) -> list[tuple[int, int]]:
    """Sizes of the inputs at which a comparison in the user's code comes out the other way."""
    sizes = {size for tensor in path.tensors() for size in tensor.shape}
    found: dict[tuple[int, int], None] = {}
    for compare, left, right, name in trace.guards:
        for size, bound, order in ((left, right, 1), (right, left, -1)):
            limit = trace.numbers.get(bound.path) if isinstance(bound, Attribute) else bound
            if isinstance(size, AxisOf) and type(limit) is int and has_users_code(modules[name]):
                old = size.node.meta["shape"][size.axis]
                others = [new for new in (limit, limit + 1, limit - 1) if not compare(*(new, limit)[::order])]
                if old in sizes and others and 0 < others[0] <= _LONGEST and compare is not operator.eq:
                    found[old, others[0]] = None
    return list(found)


def like_modules(trace: Trace, name: str) -> tuple[str, ...]:
    """Name a module and those that have its place and shapes in other blocks."""

    def shapes(module: nn.Module) -> list[Any]:
        return [type(module), *(parameter.shape for parameter in module.parameters())]

    pattern = re.compile(re.sub(r"\d+", r"\\d+", re.escape(name)))
    own = shapes(dict(trace.modules)[name])
    return tuple(path for path, module in trace.modules if pattern.fullmatch(path) and shapes(module) == own)


def searching_variations(
    trace: Trace, path: Path, name: str, names: tuple[str, ...], branches: Branches
) -> Iterator[Path]:
    """Yield ways in which the module `name` might use the rest of its layers. All of `names` are varied."""
    module = dict(trace.modules)[name]
    is_top = not name and path.example.method == "forward"
    # Of a submodule's arguments only those are known that it has defaults for.
    given = (path.example.args, path.example.kwargs) if is_top else ((), {})
    places = list(inspect.signature(module.forward).parameters)
    for key, value in _arguments(module, *given).items():
        tensors = optional_tensors(trace, name) if value is None else []
        for other in (*tensors, *_alternatives(module, value, True)):
            if is_top:
                yield _with_argument(path, key, other)
            elif name:
                for place in (key, places.index(str(key))):
                    yield _varied(path, f"another {key} for {name}", argument=Override(names, place, other))
    yield from _other_attributes(path, names, module, True)
    for taken, owner in branches:
        if owner in names:
            yield _varied(path, "another branch taken", branch=taken._replace(outcome=not taken.outcome))
