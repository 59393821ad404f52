"""In-depth growth: a new hidden layer after each layer."""

from typing import Any

import torch
from torch import nn

from growkit.apply.layers import draw, output_width
from growkit.steps._layers import AddLayers

_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


class Depth(AddLayers):
    kind, child, place = "depth", "a hidden layer", "after"

    def make(self, layer: Any, generator: torch.Generator) -> nn.Module:
        """PReLU, then a square layer. A slope of one and the identity leave the function as it was."""
        width, weight = output_width(layer), layer.weight
        dense: Any
        if weight.ndim == 2:
            dense = nn.Linear(width, width, bias=False)
            nn.init.eye_(dense.weight)
        else:
            kernel = tuple(3 if size > 1 else 1 for size in weight.shape[2:])
            groups = getattr(layer, "groups", 1)
            dense = _CONVOLUTIONS[weight.ndim](
                width, width, kernel, padding="same", groups=groups, bias=False
            )
            nn.init.dirac_(dense.weight, groups)
        if not self.exact:
            draw(dense, generator)
        return nn.Sequential(nn.PReLU(init=float(self.exact)), dense).to(weight.device, weight.dtype)
