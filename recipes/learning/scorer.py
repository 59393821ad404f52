"""The one module that both `predict` and `export` run: from pixels to scores."""

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.opening import Architecture, open_model
from growkit.recipes.training.method import logits
from torch import nn

from growkit.store.files import PathLike


class Scorer(nn.Module):
    def __init__(self, model: nn.Module, classes: list[str], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.classes, self.preprocessing = model, classes, preprocessing
        self.calibrated = isinstance(model, Classifier) and model.description.calibrated
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """From N×3×S×S RGB values in [0, 1] to each class's probability."""
        return logits(self.model, self.preprocessing.normalize(images))[:, : len(self.classes)].softmax(1)


def open_scorer(model: PathLike | nn.Module, architecture: Architecture) -> Scorer:
    """Open a file that `learn` or `run` wrote, or what `growkit.load` made of one."""
    opened, start, _, _ = open_model(model, architecture)
    if isinstance(opened, Classifier):
        return Scorer(opened, opened.classes, opened.preprocessing)
    if not (start.classes and start.preprocessing):
        name = "this model" if opened is model else model
        raise ConfigError(f"{name} names no classes; teach it some with `growkit learn`")
    return Scorer(opened, start.classes, start.preprocessing)
