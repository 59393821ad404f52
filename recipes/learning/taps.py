"""Choose where to read a model's features, from one forward pass. No architecture is known by name."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from growkit.recipes.errors import ConfigError
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

Layout = Literal["channels_first", "channels_last", "tokens", "vector"]
# How far from the wanted depth the end of a stage or block may lie, as a share of the dense layers.
_REACH = 0.06
_MAX_SIDE_CHANNELS = 1024
_MAX_QUADRANT_CHANNELS = 256


class Tap(BaseModel):
    """A module's output, and the features that are made of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    module: str
    layout: Layout
    channels: int = Field(ge=1)
    # The mean over positions and, where tokens come before the patches, the first of them.
    pooled: bool = True
    # So many channels, from the first, are also averaged over each quarter of the image.
    quadrant_channels: int = Field(default=0, ge=0)
    # New channels that read this output, averaged down to at most side_grid × side_grid positions.
    side_channels: int = Field(default=0, ge=0)
    side_grid: int = Field(default=4, ge=1)


class _Output(NamedTuple):
    module: str
    layout: Layout
    channels: int
    # Dense layers that had run when the module began, and when it ended.
    start: int
    end: int


def first_tensor(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, torch.Tensor) else None


def positions(output: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The patches of a square grid as N×positions×channels, and the class token if there is one."""
    if layout == "channels_first":
        return output.flatten(2).transpose(1, 2), None
    if layout == "channels_last":
        return output.flatten(1, 2), None
    if layout == "vector":
        return output[:, None], None
    before = output.shape[1] - math.isqrt(output.shape[1]) ** 2
    return output[:, before:], output[:, 0] if before else None


def _layout(shape: torch.Size) -> Layout | None:
    """Tell an output's layout from its shape. Images are square, so two equal axes are positions."""
    if len(shape) == 4:
        return "channels_first" if shape[2] == shape[3] else "channels_last" if shape[1] == shape[2] else None
    return "tokens" if len(shape) == 3 else "vector" if len(shape) == 2 else None


@torch.no_grad()
def _outputs(model: nn.Module, call: Callable[[], Any], batch: int) -> list[_Output]:
    """List the modules' outputs as they are made, without those of modules that run more than once."""
    dense, starts, calls, outputs = 0, {}, dict[str, int](), []

    def enter(name: str, module: nn.Module, _: Any) -> None:
        starts[name], calls[name] = dense, calls.get(name, 0) + 1

    def leave(name: str, module: nn.Module, _: Any, output: Any) -> None:
        nonlocal dense
        is_dense = any("weight" in key and p.ndim > 1 for key, p in module.named_parameters(recurse=False))
        dense += is_dense
        tensor = first_tensor(output)
        if tensor is None or not tensor.is_floating_point() or tensor.shape[:1] != (batch,):
            return
        if layout := _layout(tensor.shape):
            outputs.append(_Output(name, layout, positions(tensor, layout)[0].shape[2], starts[name], dense))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        call()
    return [output for output in outputs if calls[output.module] == 1]


def _at_depth(outputs: list[_Output], share: float) -> _Output:
    """Pick the output near this depth: a stage's before a block's, a block's before a layer's."""
    depth = outputs[-1].end
    reach = max(_REACH * depth, min(abs(output.end - share * depth) for output in outputs))
    near = [output for output in outputs if abs(output.end - share * depth) <= reach]
    # Of equals the last is taken, which lies behind the activation.
    return max(reversed(near), key=lambda o: (max(o.end - o.start, 1), -abs(o.end - share * depth)))


def choose_taps(model: nn.Module, call: Callable[[], Any], batch: int, *, with_side: bool) -> list[Tap]:
    """Pooled features from half, three quarters and all of the depth, and side channels in between."""
    outputs = _outputs(model, call, batch)
    if not outputs:
        raise ConfigError("no layer of this model gives a tensor of features for each image")
    maps = [output for output in outputs if output.layout != "vector" and output.end] or outputs
    half, between, late = (_at_depth(maps, share) for share in (0.5, 0.65, 0.75))
    # Layers between the last map and the classifier, such as attention pooling, make an embedding.
    embeddings = [o for o in outputs if o.layout == "vector" and maps[-1].end < o.end < outputs[-1].end]
    pooled = [half, late, maps[-1], *embeddings[-1:]]
    grids = {late: 4, between: 4, half: 8} if with_side else {}
    return [
        Tap(
            module=output.module,
            layout=output.layout,
            channels=output.channels,
            pooled=output in pooled,
            quadrant_channels=min(output.channels, _MAX_QUADRANT_CHANNELS) * (with_side and output == late),
            side_channels=min(8 * output.channels, _MAX_SIDE_CHANNELS) * (output in grids),
            side_grid=grids.get(output, 4),
        )
        for output in outputs
        if output in pooled or output in grids
    ]
