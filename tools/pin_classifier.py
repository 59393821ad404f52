"""The tiny classifiers, with their outputs, that tools/pin_release.py stores.

The networks are defined here and must never change, since the files don't hold their classes.
"""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import growkit
from growkit import recipes

SIZE = 12
COLOURS = {"cherry": (200, 30, 30), "prune é": (40, 30, 190), "lime": (40, 190, 30), "lemon": (210, 200, 30)}


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def convolutions() -> nn.Module:
    blocks = (Residual(nn.Conv2d(3, 2, 1), nn.Tanh(), nn.Conv2d(2, 3, 1)) for _ in range(8))
    return nn.Sequential(nn.Conv2d(3, 3, 3), *blocks)


class Tokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 3, 2, 2)
        self.blocks = nn.Sequential(
            *(Residual(nn.Linear(3, 2), nn.GELU(), nn.Linear(2, 3)) for _ in range(8))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        patches = self.patches(x).flatten(2).transpose(1, 2)
        return self.blocks(torch.cat([patches.amax(1, keepdim=True), patches], 1))


# By file: the network and the method.
PINNED = {
    "grow": (convolutions, "grow"),
    "grow-tokens": (Tokens, "grow"),
    "lda": (convolutions, "lda"),
    "ranpac": (convolutions, "ranpac"),
    "nearest-mean": (convolutions, "nearest-mean"),
}


def paint(root: Path, names: list[str], seed: int) -> Path:
    generator = torch.Generator().manual_seed(seed)
    for name in names:
        (root / name).mkdir(parents=True)
        for number in range(10):
            pixels = torch.tensor(COLOURS[name]) + torch.randint(
                -30, 30, (SIZE, SIZE, 3), generator=generator
            )
            Image.fromarray(pixels.byte().numpy()).save(root / name / f"{number}.png")
    return root


def pin_classifiers(folder: Path) -> None:
    folder.mkdir()
    torch.manual_seed(0)
    outputs = {"pixels": torch.rand(4, 3, SIZE, SIZE)}
    with tempfile.TemporaryDirectory() as scratch:
        photos = paint(Path(scratch), list(COLOURS)[:3], seed=0)
        for name, (network, method) in PINNED.items():
            path = recipes.learn(
                photos, network(), folder / f"{name}.safetensors", method=method, image_size=SIZE
            ).path
            classifier = growkit.load(path, network())
            outputs[name] = classifier(classifier.preprocessing.normalize(outputs["pixels"])).detach()
    save_file(outputs, folder / "outputs.safetensors")
