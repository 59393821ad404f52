"""How the weights of a feed-forward branch are dealt out to experts, and how their router starts."""

from functools import partial
from typing import Annotated, Self

import torch
from pydantic import BaseModel, Field, model_validator

from growkit.apply.tensors import seeded
from growkit.limits import MAX_EXPERTS
from growkit.plan.derived import Derived, Piece
from growkit.plan.feed_forward import Branch, Projection, Size

_ROUTER_STD = 0.02


class Upcycling(BaseModel, frozen=True):
    """Experts come in copies of the whole branch. Each expert is one of a copy's `slices` of hidden units.

    The router's weights sum to one, and a copy's slices share a row of it. So they are chosen together, and
    with outputs that are `slices` times larger they sum to the branch.
    """

    experts: Annotated[Size, Field(le=MAX_EXPERTS)]
    top_k: Size
    slices: Size = 1
    # Outside the first copy, half of the hidden units of each expert get random weights.
    is_redrawn: bool = False
    seed: int = 0

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k must be at most experts, {self.experts}; got {self.top_k}")
        for name in ("experts", "top_k"):
            if (count := getattr(self, name)) % self.slices:
                raise ValueError(f"{name} must be a multiple of slices, {self.slices}; got {count}")
        return self

    def first_weights(self, branch: Branch, *layers: Projection) -> Derived:
        """The weights of first layers, one under the other, stacked by expert."""
        pieces = [
            Piece(
                f"{layer.path}.weight",
                layer.shape,
                int(layer.is_transposed),
                *span,
                layer.is_transposed,
                vary=self._redrawing(branch, expert, 0, layer.path, span),
            )
            for expert in range(self.experts)
            for layer in layers
            for span in self._spans(branch, layer.outputs, expert)
        ]
        return self._stacked(pieces, sum(layer.outputs for layer in layers) // self.slices, layers[0].inputs)

    def first_bias(self, branch: Branch, layer: Projection) -> Derived:
        spans = [
            span for expert in range(self.experts) for span in self._spans(branch, layer.outputs, expert)
        ]
        pieces = [Piece(f"{layer.path}.bias", (layer.outputs,), 0, *span) for span in spans]
        return self._stacked(pieces, layer.outputs // self.slices)

    def last_weight(self, branch: Branch) -> Derived:
        layer = branch.last
        pieces = [
            Piece(
                f"{layer.path}.weight",
                layer.shape,
                int(not layer.is_transposed),
                *span,
                layer.is_transposed,
                factor=self.slices,
                vary=self._redrawing(branch, expert, 1, layer.path, span),
            )
            for expert in range(self.experts)
            for span in self._spans(branch, layer.inputs, expert)
        ]
        return self._stacked(pieces, layer.outputs, layer.inputs // self.slices)

    def last_bias(self, branch: Branch) -> Derived:
        shape = (branch.last.outputs,)
        pieces = (Piece(f"{branch.last.path}.bias", shape),) * self.experts
        return Derived((self.experts, *shape), pieces, ((0, 1, self.experts),))

    def router(self, branch: Branch, like: torch.Tensor, avoids_ties: bool = False) -> torch.Tensor:
        """Draw the router's weight, in the dtype and on the device of `like`.

        If two copies tie, top-k may take the same slice of both. In 16 bits, independent rows tie for one
        token in a hundred. With `avoids_ties` the rows are one row times 1, -1, 1/2, -1/2 and so on, and
        then no rounding brings two together.
        """
        copies, generator = self.experts // self.slices, seeded(self.seed, branch.last.path, "router")
        rows = (
            torch.randn(copies, branch.first[0].inputs, generator=generator).mul(_ROUTER_STD).to(like.dtype)
        )
        if avoids_ties:
            rows = torch.stack([rows[0] * (-1) ** copy / 2 ** (copy // 2) for copy in range(copies)])
        return rows.repeat_interleave(self.slices, 0).to(like.device)

    def _spans(self, branch: Branch, size: int, expert: int) -> list[tuple[int, int]]:
        """An expert's share of an axis that has the hidden units once, or twice for gate and value."""
        if self.slices == 1 and size % branch.width:
            return [(0, size)]
        share = branch.width // self.slices
        starts = range(expert % self.slices * share, size, branch.width)
        return [(start, start + share) for start in starts]

    def _stacked(self, pieces: list[Piece], *shape: int) -> Derived:
        return Derived((self.experts, *shape), tuple(pieces), ((0, self.slices, self.experts),))

    def _redrawing(
        self, branch: Branch, expert: int, axis: int, *key: object
    ) -> partial[torch.Tensor] | None:
        if not self.is_redrawn or expert < self.slices:
            return None
        return partial(_redrawn, axis=axis, expert=(self.seed, branch.last.path, expert), key=key)


def _redrawn(weights: torch.Tensor, axis: int, expert: object, key: object) -> torch.Tensor:
    """Draw half of the units anew, with the weights' mean and spread: the same half in each of the layers."""
    units = torch.randperm(weights.shape[axis], generator=seeded(expert))[: weights.shape[axis] // 2]
    spread, mean = torch.std_mean(weights.float())
    shape = [len(units) if index == axis else size for index, size in enumerate(weights.shape)]
    drawn = torch.randn(shape, generator=seeded(expert, key)).to(weights.device) * spread + mean
    return weights.index_copy(axis, units.to(weights.device), drawn.to(weights.dtype))
