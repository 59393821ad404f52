"""Find the constructor's arguments that build a grown model, where a library keeps no config in step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.torch_private import children_of
from growkit.trace import attributes

Arguments = dict[str, Any]
# An argument's name, and the place in it if it is a sequence.
Place = tuple[str, int | None]


def changed_arguments(
    model: nn.Module, build: Callable[[Arguments], nn.Module], given: Arguments
) -> Arguments:
    """The changes to `given` that bring `build` nearest to the model's shapes. The caller checks them."""
    wanted = _shapes(model)

    def misfits(changes: dict[Place, Any]) -> float:
        with Attempt("building with other arguments"), torch.device("meta"):
            return _misfits(_shapes(build(_applied(given, changes))), wanted)
        return math.inf

    with torch.device("meta"):
        before, after = _sizes(build({})), _sizes(model)
    successors: dict[Any, dict[Any, None]] = defaultdict(dict)
    for path, old in before.items():
        if (new := after.get(path, old)) != old:
            successors[old][new] = successors[path.rpartition(".")[2], old][new] = None
    places = dict(_numbers(given))
    # A width and its number of heads have to change together, and the model names both as its arguments do.
    named = {place: next(iter(new)) for place, old in places.items() if (new := successors[place[0], old])}
    best = min((named, {}), key=misfits)
    fewest, ratios = misfits(best), _ratios(successors)
    for place, old in [*places.items()] * 2:
        for new in [*successors[old], *ratios[old] * ("ratio" in place[0])] if fewest else ():
            if (found := misfits(best | {place: new})) < fewest:
                best, fewest = best | {place: new}, found
    return _applied(given, best)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _misfits(own: dict[str, torch.Size], wanted: dict[str, torch.Size]) -> int:
    """A missing tensor counts for more than one whose every axis is wrong."""
    axes = sum(a != b for key in own.keys() & wanted for a, b in zip(own[key], wanted[key], strict=False))
    return axes + 10 * len(own.keys() ^ wanted.keys())


def _sizes(model: nn.Module) -> dict[str, Any]:
    lengths = {
        f"{path}.length": len(children_of(module))
        for path, module in attributes.walk(model)
        if isinstance(module, nn.Sequential | nn.ModuleList)
    }
    return {path: n for path, n in attributes.numbers(model).items() if type(n) is int} | lengths


def _ratios(successors: dict[Any, dict[Any, None]]) -> dict[float, list[float]]:
    """What an argument such as `mlp_ratio` may have become. Constructors round the product down."""
    pairs = [(old, new) for old, news in successors.items() if type(old) is int and old for new in news]
    ratios: dict[Any, list[Any]] = defaultdict(list)
    for inner, wide_inner in pairs:
        for outer, wide_outer in pairs:
            ratios[inner / outer] += [wide_inner / wide_outer, (wide_inner + 0.25) / wide_outer]
    return ratios


def _numbers(arguments: Arguments) -> Iterator[tuple[Place, Any]]:
    for name, value in arguments.items():
        entries: Any = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        yield from (((name, index), item) for index, item in entries if type(item) in (int, float))


def _applied(given: Arguments, changes: dict[Place, Any]) -> Arguments:
    return {
        name: value if index is None else [changes.get((name, i), item) for i, item in enumerate(given[name])]
        for (name, index), value in changes.items()
    }
