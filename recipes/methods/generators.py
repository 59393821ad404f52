"""PRE-DFKD's image generator, and the encoder that makes a VAE of it."""

import math

import torch
from torch import nn

LATENT = 100


def generator(shape: torch.Size, width: int) -> nn.Module:
    channels, height, breadth = shape
    sizes = [(math.ceil(height / step), math.ceil(breadth / step)) for step in (4, 2, 1)]
    layers = nn.Sequential(
        nn.Linear(LATENT, width * math.prod(sizes[0])),
        nn.Unflatten(1, (width, *sizes[0])),
        nn.BatchNorm2d(width),
    )
    for size, outputs in ((sizes[1], width), (sizes[2], width // 2)):
        layers.extend([nn.Upsample(size), nn.Conv2d(width, outputs, 3, padding=1)])
        layers.extend([nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)])
    last = [nn.Conv2d(width // 2, channels, 3, padding=1), nn.Tanh(), nn.BatchNorm2d(channels, affine=False)]
    return layers.extend(last)


def encoder(shape: torch.Size, width: int) -> nn.Module:
    """Gives the latent's means and log-variances, side by side."""
    layers = nn.Sequential()
    for inputs, outputs in ((shape[0], width // 2), (width // 2, width)):
        layers.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)])
    positions = math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)
    return layers.extend([nn.Flatten(), nn.Linear(width * positions, 2 * LATENT)])
