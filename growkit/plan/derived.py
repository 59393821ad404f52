"""Tensors that a growth puts together from pieces of old ones, such as the stacked weights of experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A run of an old tensor along one axis."""

    source: str
    source_shape: Shape
    axis: int = 0
    start: int = 0
    # None for all the rest.
    stop: int | None = None
    is_transposed: bool = False
    # The rest applies to weights and their averages, not to gradients. They become (old + offset) * factor.
    offset: float = 0.0
    factor: float = 1.0
    # Returns other values for them, such as partly redrawn ones.
    vary: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def span(self) -> range:
        return range(self.start, self.source_shape[self.axis] if self.stop is None else self.stop)

    @property
    def shape(self) -> Shape:
        shape = tuple(len(self.span) if a == self.axis else size for a, size in enumerate(self.source_shape))
        return shape[::-1] if self.is_transposed else shape

    @property
    def rounds(self) -> bool:
        """Whether its values may need more digits than the old ones have."""
        return bool(self.offset) or math.frexp(self.factor)[0] != 0.5

    def of(self, source: torch.Tensor) -> torch.Tensor:
        """Return the view of `source` that the piece is."""
        view = source.narrow(self.axis, self.start, len(self.span))
        return view.T if self.is_transposed else view


@dataclass(frozen=True)
class Derived:
    """A tensor whose entries are, in order, those of its pieces."""

    shape: Shape
    pieces: tuple[Piece, ...]
    # The axis, start and stop of each slab that counts as new. In the rest, each old entry stands once.
    new: tuple[tuple[int, int, int], ...] = ()

    @property
    def sources(self) -> dict[str, Shape]:
        return {piece.source: piece.source_shape for piece in self.pieces}

    def parts(self, tensor: torch.Tensor) -> list[tuple[Piece, torch.Tensor]]:
        """Pair each piece with its part of a tensor of the derived shape: a view, if that is contiguous."""
        runs = tensor.reshape(-1).split([math.prod(piece.shape) for piece in self.pieces])
        return [(piece, run.view(piece.shape)) for piece, run in zip(self.pieces, runs, strict=True)]
