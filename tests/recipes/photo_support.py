"""Folders of small striped images, and small models to learn them with."""

import zlib

import numpy as np
import torch
from PIL import Image
from torch import nn

SIZE = 16
# A class is a colour and a direction of stripes.
CLASSES = {
    "cherry": ((200, 30, 30), 0),
    "tomato": ((200, 30, 30), 1),
    "plum": ((40, 30, 190), 0),
    "lime": ((40, 190, 30), 1),
    "lemon": ((210, 200, 30), 0),
}


def draw(kind, random, noise=20, dim=1.0):
    colour, axis = CLASSES[kind]
    stripes = np.sin(np.indices((SIZE, SIZE))[axis] * 1.5 + random.uniform(0, 7))[..., None]
    pixels = dim * (np.array(colour) + 40 * stripes) + random.normal(0, noise, (SIZE, SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photograph(root, kinds, count=12, **style):
    """`kinds` may map a folder's name to its kind. Each folder gets other images."""
    for name, kind in kinds.items() if isinstance(kinds, dict) else zip(kinds, kinds, strict=True):
        (root / name).mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(f"{root.name} {kind}".encode()))
        for number in range(count):
            draw(kind, random, **style).save(root / name / f"{number}.png")
    return root


def pixels_of(paths):
    return np.stack([np.asarray(Image.open(path), np.float32).transpose(2, 0, 1) / 255 for path in paths])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return (x + self.second(self.first(x).relu())).relu()


def own_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), Block(8), Block(8), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(8, 3))
    model.pretrained_cfg = {"input_size": (3, SIZE, SIZE), "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.25)}
    return model
