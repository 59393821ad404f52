"""The shapes that the commonest layers return. torch is slower to say, even for an empty batch."""

from typing import Any

import torch

from growkit.trace.sizes import plain


def result_shape(name: str, args: Any, kwargs: Any) -> tuple[int, ...] | None:
    """Compute the shape of a call's result. None unless it is a plain call, as torch's own layers make."""
    x = args[0]
    tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
    if (
        x.ndim != 4
        or not x.is_floating_point()
        or torch.is_autocast_enabled(x.device.type)
        or any(tensor.dtype != x.dtype or tensor.device != x.device for tensor in tensors)
    ):
        return None
    if name == "conv2d" and len(args) == 7 and all(type(item) is tuple for item in args[3:6]):
        return _convolved(x.shape, *args[1:])
    if name == "batch_norm" and len(tensors) == 5 and all(t.shape == x.shape[1:2] for t in tensors[1:]):
        return tuple(x.shape)
    if name == "adaptive_avg_pool2d" and args[1:] in ((1,), ((1, 1),)):
        return (*x.shape[:2], 1, 1)
    return None


def _convolved(
    shape: torch.Size, weight: torch.Tensor, bias: Any, strides: Any, pads: Any, dilations: Any, groups: int
) -> tuple[int, ...] | None:
    written, read, *kernel = weight.shape
    if not len(kernel) == len(strides) == len(pads) == len(dilations) == 2:
        return None
    sizes = [
        (size + 2 * plain(pad) - plain(dilation) * (taps - 1) - 1) // plain(stride) + 1
        for size, taps, stride, pad, dilation in zip(shape[2:], kernel, strides, pads, dilations, strict=True)
    ]
    fits = shape[1] == read * plain(groups) and min(sizes) > 0 and (bias is None or bias.shape == (written,))
    return (shape[0], written, *sizes) if fits else None
