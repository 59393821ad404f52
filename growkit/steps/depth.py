"""In-depth growth: a new hidden layer after each layer."""

from typing import Any

import torch
from pydantic import Field
from torch import nn

from growkit.apply.layers import draw, output_width
from growkit.plan.causality import causal_axes
from growkit.steps._layers import AddLayers, LayersPlan
from growkit.steps._plan import Count
from growkit.steps._trial import Trial
from growkit.torch_private import parameters_of

_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


class DepthPlan(LayersPlan):
    kind = "depth"
    child = "a hidden layer"
    place = "after"

    # By layer, the axes on which the new kernel has one tap, to keep a causal model causal.
    pointwise: dict[str, tuple[Count, ...]] = Field(default_factory=dict)

    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module:
        """Build a PReLU and a square layer. A slope of one and the identity leave the function as it was."""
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


class Depth(AddLayers):
    """Put a new layer after each hidden linear or convolutional one. It starts as the identity."""

    kind = "depth"
    stored_as = DepthPlan

    def plan(self, trial: Trial) -> LayersPlan:
        plan, causal = super().plan(trial), causal_axes(trial.trace.graph, dict(trial.model.named_buffers()))
        ranks = {p: parameters_of(trial.model.get_submodule(p))["weight"].ndim - 2 for p in plan.layers}
        return plan.replaced(
            pointwise={p: sorted(causal[rank]) for p, rank in ranks.items() if causal.get(rank)}
        )
