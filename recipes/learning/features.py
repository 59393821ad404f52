"""One vector for each image, from several depths of a backbone."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from growkit.recipes.learning.taps import Tap, first_tensor, positions
from torch import nn

# A side channel fires on what lies this many standard deviations along its direction.
_THRESHOLD = 0.5


def run_backbone(backbone: nn.Module, inputs: torch.Tensor, interpolate: bool) -> Any:
    return backbone(inputs, interpolate_pos_encoding=True) if interpolate else backbone(inputs)


def _averaged(patches: torch.Tensor, grid: int) -> torch.Tensor:
    """Adaptive average pooling, as a product: ONNX has no pooling into unequal windows."""
    side = math.isqrt(patches.shape[1])
    if side <= grid:
        return patches
    windows = [range(cell * side // grid, -(-(cell + 1) * side // grid)) for cell in range(grid)]
    shares = [[(place in window) / len(window) for place in range(side)] for window in windows]
    return (
        patches.new_tensor([[a * b for a in row for b in column] for row in shares for column in shares])
        @ patches
    )


def _directions(count: int, width: int, generator: torch.Generator) -> torch.Tensor:
    """Random unit rows in orthogonal sets, which cover the space more evenly than independent ones."""
    size = min(count, width) or 1
    draws = (torch.randn(width, size, generator=generator) for _ in range(math.ceil(count / size)))
    return torch.cat([torch.empty(0, width), *(torch.linalg.qr(draw).Q.T for draw in draws)])[:count]


class Features(nn.Module):
    """Turns images into one vector each, from the backbone's outputs at its taps.

    Side channels read the backbone and never write into it. A projection gives RanPAC's features.
    """

    def __init__(
        self,
        backbone: nn.Module,
        taps: Sequence[Tap],
        interpolate: bool,
        sides: Sequence[torch.Tensor],
        projection: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.taps, self.interpolate = backbone, list(taps), interpolate
        self.sides = nn.ParameterList(nn.Parameter(weight, requires_grad=False) for weight in sides)
        self.projection = None if projection is None else nn.Parameter(projection, requires_grad=False)
        self.eval()

    @classmethod
    def drawn(cls, backbone: nn.Module, taps: Sequence[Tap], interpolate: bool, seed: int) -> "Features":
        generator = torch.Generator().manual_seed(seed)
        sides = [_directions(tap.side_channels, tap.channels, generator) for tap in taps]
        return cls(backbone, taps, interpolate, sides)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.joined([part for tap in self.by_tap(inputs) for part in tap.values()])

    def joined(self, parts: list[torch.Tensor]) -> torch.Tensor:
        if self.projection is None:
            return torch.cat(parts, 1)
        return (
            F.linear(torch.cat([F.layer_norm(p, p.shape[1:]) for p in parts], 1), self.projection)
            .relu()
            .float()
        )

    def by_tap(self, inputs: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        found: dict[int, dict[str, torch.Tensor]] = {}

        def read(index: int, module: nn.Module, _: Any, output: Any) -> None:
            # At once, since the next layer may change its input in place.
            found[index] = self._parts(index, first_tensor(output))

        with ExitStack() as hooks:
            for index, tap in enumerate(self.taps):
                module = self.backbone.get_submodule(tap.module)
                hooks.enter_context(module.register_forward_hook(partial(read, index)))
            run_backbone(self.backbone, inputs, self.interpolate)
        return [found[index] for index in range(len(self.taps))]

    def _parts(self, index: int, output: Any) -> dict[str, torch.Tensor]:
        tap, parts = self.taps[index], {}
        patches, token = positions(output.float(), tap.layout)
        if tap.pooled:
            parts["mean"] = patches.mean(1)
        if tap.pooled and token is not None:
            parts["token"] = token.clone()
        if tap.quadrant_channels and patches.shape[1] > 1:
            parts["quadrants"] = (
                _averaged(patches[..., : tap.quadrant_channels], 2).flatten(1).float().clone()
            )
        if tap.side_channels:
            normalised = F.layer_norm(_averaged(patches, tap.side_grid), (tap.channels,))
            firing = (F.linear(normalised, self.sides[index]) - _THRESHOLD).relu().float().mean(1)
            # The root makes these skewed values nearly Gaussian, as the discriminant assumes.
            parts["side"] = (firing + 1e-3).sqrt()
        return parts
