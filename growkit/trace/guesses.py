"""Inputs for methods and layers that no example calls."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from growkit.torch_private import Convolution, parameters_of
from growkit.trace.example import Example
from growkit.trace.graph import Trace

_MOST_GUESSES = 24
_LENGTH, _SIDE = 5, 16


def _made(trace: Trace, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    weight = next(trace.modules[0][1].parameters())
    noise = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0)).to(weight.device)
    dtype = dtype or weight.dtype
    return (noise if dtype.is_floating_point else noise > 0).to(dtype)


def _like(trace: Trace, nodes: Sequence[fx.Node]) -> list[torch.Tensor]:
    return [_made(trace, node.meta["shape"], node.meta["dtype"]) for node in nodes]


def _batch(trace: Trace) -> tuple[int, ...]:
    return next((node.meta["shape"] for node in trace.paths[0].inputs if node.meta["shape"]), (2,))


def _for_layer(trace: Trace, layer: nn.Module) -> list[torch.Tensor]:
    """Make inputs that fit the first layer with weights inside."""
    batch, *rest = _batch(trace)
    length = rest[0] if rest else _LENGTH
    for first in layer.modules():
        if isinstance(first, nn.Embedding):
            return [_made(trace, shape, torch.long) for shape in ((batch,), (batch, length))]
        if isinstance(first, Convolution):
            rank = len(first.kernel_size)
            sides = dict.fromkeys(
                [tuple(rest[-rank:]) if len(rest) > rank else (_SIDE,) * rank, (_SIDE,) * rank, (1,) * rank]
            )
            return [_made(trace, (batch, first.in_channels, *side)) for side in sides]
        if width := getattr(first, "in_features", None) or getattr(first, "input_size", None):
            return [_made(trace, shape) for shape in ((batch, width), (batch, length, width))]
    return []


def _for_modules(trace: Trace, modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    """Make inputs like those that the modules were seen to take, or else that fit their first layers."""
    paths, found = {id(module): path for path, module in trace.modules}, []
    for module in modules:
        first = next((paths[id(m)] for m in module.modules() if paths.get(id(m)) in trace.calls), None)
        found += _for_layer(trace, module) if first is None else _like(trace, trace.calls[first][0].inputs)
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            found += [tensor for child in module.children() for tensor in _for_layer(trace, child)[:1]]
    return found


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list({(tensor.shape, tensor.dtype): tensor for tensor in reversed(tensors)}.values())[::-1]


def guessed_calls(
    trace: Trace, method: str, function: Callable[..., Any], used: Sequence[nn.Module]
) -> Iterator[Example]:
    """Yield guesses at a call of `function`, which uses these modules, the likeliest first."""
    main = trace.paths[0].path.example
    parameters = inspect.signature(function).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    count = len(needed) or int(any(p.kind is p.VAR_POSITIONAL for p in parameters))
    labels = _made(trace, _batch(trace)[:1], torch.long)
    tensors = _distinct([*main.tensors(), *_for_modules(trace, used)])
    choices = [*tensors, 1, 0, labels, *[(tensor, labels) for tensor in tensors[:1]]]
    if count == len(main.args) > 1:
        yield Example(main.args, method=method)
    # In order of the least likely argument, so that no argument's choices are left untried.
    places = itertools.product(range(len(choices)), repeat=min(count, 3))
    for chosen in sorted(places, key=sum)[:_MOST_GUESSES] if count < 4 else ():
        yield Example(tuple(choices[place] for place in chosen), method=method)


def optional_tensors(trace: Trace, name: str) -> list[torch.Tensor]:
    """Make tensors to pass in place of None: input for the idle layers, a mask, labels or a state."""
    module, call = dict(trace.modules)[name], trace.calls[name][0]
    paths = {id(child): path for path, child in trace.modules}
    idle = [child for child in module.children() if paths[id(child)] not in trace.calls]
    # An argument may be handed down to a layer in each block.
    layers = (m for m in module.modules() if paths[id(m)] not in trace.calls and parameters_of(m))
    further = [tensor for layer in layers for tensor in _for_layer(trace, layer)]
    shapes = [node.meta["shape"] for node in (*call.inputs[:1], *call.outputs[:1])]
    # The mask of a sequence may leave out its class token.
    leading = [(shape[0], shape[1] - less) for shape in shapes if len(shape) in (2, 3) for less in (0, 1)]
    leading = [shape for shape in leading if shape[1] > 1] + [shape[:1] for shape in shapes]
    masks = [_made(trace, shape, dtype) for dtype in (torch.bool, torch.long) for shape in leading]
    inner = [c for child in module.children() for c in trace.calls.get(paths[id(child)], ())[:1]]
    states = _like(trace, [*call.inputs[:1], *(node for c in inner for node in c.outputs)])
    return _distinct([*_for_modules(trace, idle), *further, *masks, *states])[:_MOST_GUESSES]
