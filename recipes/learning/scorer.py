"""The one module that both `predict` and `export` run: from pixels to scores."""

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.opening import Architecture, open_checkpoint, stored_model
from growkit.recipes.scenarios.start import NOTE, Start
from growkit.recipes.training.method import logits
from torch import nn

from growkit.errors import CheckpointError, refusing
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
    """Of a file that `learn` or `run` wrote, or of a classifier that `growkit.load` gave."""
    name, notes = "this model", {}
    if not isinstance(model, nn.Module):
        source = open_checkpoint(model, architecture)
        name, notes, model = str(model), source.stored_notes, stored_model(source)
    if isinstance(model, Classifier):
        return Scorer(model, model.classes, model.preprocessing)
    if NOTE not in notes:
        raise ConfigError(f"{name} names no classes; teach it some with `growkit learn`")
    with refusing(CheckpointError, f"the classes or the preprocessing in {name} are damaged"):
        run = Start.model_validate(notes[NOTE])
        return Scorer(model, run.classes, Preprocessing.model_validate(run.preprocessing))
