"""In-depth growth: a new hidden layer after each layer."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from growkit.apply.layers import draw, output_width
from growkit.plan.causality import causal_axes
from growkit.steps._layers import AddLayers
from growkit.steps._step import count
from growkit.steps._trial import Trial
from growkit.torch_private import parameters_of

_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


@dataclass(frozen=True)
class Depth(AddLayers):
    kind, child, place = "depth", "a hidden layer", "after"
    # By layer, the axes on which the new kernel has one tap, so that a causal model stays causal.
    pointwise: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def _planned(cls, trial: Trial) -> Self:
        step, causal = (
            super()._planned(trial),
            causal_axes(trial.trace.graph, dict(trial.model.named_buffers())),
        )
        ranks = {
            path: parameters_of(trial.model.get_submodule(path))["weight"].ndim - 2 for path in step.layers
        }
        axes = {path: tuple(sorted(causal[rank])) for path, rank in ranks.items() if causal.get(rank)}
        return replace(step, pointwise=axes)

    def encode(self) -> dict[str, Any]:
        return super().encode() | ({"pointwise": self.pointwise} if self.pointwise else {})

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Self:
        pointwise = {path: tuple(map(count, axes)) for path, axes in dict(data.get("pointwise", {})).items()}
        return replace(super().decode(data), pointwise=pointwise)

    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module:
        """PReLU, then a square layer. A slope of one and the identity leave the function as it was."""
        width, weight = output_width(layer), layer.weight
        dense: Any
        if weight.ndim == 2:
            dense = nn.Linear(width, width, bias=False)
            nn.init.eye_(dense.weight)
        else:
            pointwise = self.pointwise.get(path, ())
            kernel = tuple(1 if n == 1 or axis in pointwise else 3 for axis, n in enumerate(weight.shape[2:]))
            groups = getattr(layer, "groups", 1)
            dense = _CONVOLUTIONS[weight.ndim](
                width, width, kernel, padding="same", groups=groups, bias=False
            )
            nn.init.dirac_(dense.weight, groups)
        if not self.exact:
            draw(dense, generator)
        return nn.Sequential(nn.PReLU(init=float(self.exact)), dense).to(weight.device, weight.dtype)
