"""Make derived tensors from their pieces, and get the old tensors back from them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from growkit.plan.derived import Derived, Piece
from growkit.torch_private import parameters_of
from growkit.trace.lazy import LazyTensor, narrowest
from growkit.trace.lazy_stack import LazyStack, parts_of

Tensors = Mapping[str, torch.Tensor]


@torch.no_grad()
def derive(derived: Derived, old: Tensors, as_weights: bool = True) -> torch.Tensor:
    """Put a tensor together from the `old` ones. If one of those is lazy, so is the result.

    Unless they are weights, their entries are only moved and repeated.
    """
    for name, shape in derived.sources.items():
        if old[name].shape != shape:
            raise ValueError(f"{name} has shape {list(old[name].shape)}, and not {list(shape)}")
    if not as_weights:
        plain = tuple(replace(piece, offset=0.0, factor=1.0, vary=None) for piece in derived.pieces)
        derived = replace(derived, pieces=plain)
    sources = [old[name] for name in derived.sources]
    if any(isinstance(source, LazyTensor) for source in sources):
        blocks = [block for piece in derived.pieces for block in _lazy_blocks(piece, old[piece.source])]
        return LazyStack.joined(derived.shape, blocks)
    result = sources[0].new_empty(derived.shape)
    for piece, part in derived.parts(result):
        part.copy_(_weights(piece, old[piece.source], result.dtype))
    return result


def _weights(piece: Piece, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The piece's values. They stay in a narrower dtype than the wanted one, if that loses nothing."""
    values = piece.of(narrowest(source) if isinstance(source, LazyTensor) else source.detach())
    if piece.offset or piece.factor != 1:
        precise = torch.promote_types(dtype, torch.float32) if piece.rounds else values.dtype
        values = (values.to(precise) + piece.offset) * piece.factor
    return piece.vary(values) if piece.vary else values


def _lazy_blocks(piece: Piece, source: torch.Tensor) -> Iterable[LazyTensor]:
    if isinstance(source, LazyStack) and source.blocks and piece.axis == 0 and len(piece.span) == 1:
        # One expert of a stack, which is read without the others.
        blocks = parts_of(source, len(source))[piece.start]
        if not (piece.vary or piece.offset or piece.factor != 1):
            return blocks
        source = LazyStack.joined(piece.shape, blocks)
        piece = replace(piece, source_shape=piece.shape, start=0, stop=None)
    make = partial(_weights, piece, source, source.dtype)
    return [LazyTensor.of(piece.shape, source.dtype, source.device, make)]


@torch.no_grad()
def source_from(name: str, derived: Mapping[str, Derived], grown: Tensors) -> torch.Tensor:
    """Recover an old tensor from the first of each of its pieces. `grown` has the tensors that it is in."""
    parts = [part for target, own in derived.items() for part in own.parts(grown[target])]
    parts = [(piece, values) for piece, values in parts if piece.source == name]
    source = parts[0][1].new_empty(parts[0][0].source_shape)
    for piece, values in reversed(parts):
        piece.of(source).copy_(values / piece.factor - piece.offset)
    return source


def set_parameter(model: nn.Module, name: str, values: torch.Tensor, is_trained: bool = True) -> None:
    """Give a module a parameter, which may be lazy."""
    path, _, leaf = name.rpartition(".")
    parameter = values if isinstance(values, LazyTensor) else nn.Parameter(values, is_trained)
    parameters_of(model.get_submodule(path))[leaf] = parameter
