"""The usual augmentation of CIFAR: pad by an eighth, crop at random, and perhaps mirror."""

import torch
from torch import nn


def augmented(images: torch.Tensor, kind: str) -> torch.Tensor:
    """Shift and perhaps mirror a batch of bytes, padding with black, on its own device."""
    if kind == "none":
        return images
    count, _, height, width = images.shape
    margin, device = max(1, min(height, width) // 8), images.device
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if kind == "crop-flip":
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = nn.functional.pad(images, (margin,) * 4)
    picked = padded[torch.arange(count, device=device)[:, None, None], :, rows[:, :, None], columns[:, None]]
    return picked.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
