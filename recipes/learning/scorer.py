"""The one module that `predict`, `evaluate` and `export` run: from pixels to scores."""

from collections.abc import Iterator, Sequence

import torch
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.images.items import Source
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.extraction import batch_size
from growkit.recipes.opening import Architecture, open_model
from growkit.recipes.training.machine import device_named
from growkit.recipes.training.method import logits
from torch import nn

from growkit.errors import refusing
from growkit.progress import Listener
from growkit.store.files import PathLike


class Scorer(nn.Module):
    def __init__(self, model: nn.Module, classes: list[str], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.classes, self.preprocessing = model, classes, preprocessing
        self.calibrated = isinstance(model, Classifier) and model.description.calibrated
        # With a rate of unknown images: the familiarity below which an image is one.
        self.threshold: float | None = None
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """From N×3×S×S RGB values in [0, 1] to each class's probability."""
        return logits(self.model, self.preprocessing.normalize(images))[:, : len(self.classes)].softmax(1)

    def judge(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The probabilities, and for each image whether it is of a known class."""
        if self.threshold is None or not isinstance(self.model, Classifier):
            return self(images), images.new_ones(len(images), dtype=torch.bool)
        features = self.model.features(self.preprocessing.normalize(images))
        return self.model.logits(features).softmax(1), self.model.fitted_familiarity()(
            features
        ) >= self.threshold

    def read_and_judge(
        self, sources: Sequence[Source], device: str, skipped: dict[str, str], progress: Listener
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, bool]]:
        """Yield each readable image's index, pixels, probabilities, and whether it is known.

        This is in float32, so that a label depends on neither the processor nor the batch.
        """
        place, size, unread = device_named(device), batch_size(self.preprocessing.size), len(sources)
        self.to(place)
        for begin in range(0, len(sources), size):
            progress("Labelling", begin, len(sources))
            images, rows = read_images(sources[begin : begin + size], self.preprocessing, skipped)
            if rows:
                with (
                    torch.no_grad(),
                    refusing(ConfigError, "the model fails on images as its file describes them"),
                ):
                    scores, known = self.judge(images.to(place) / 255)
                yield from zip(
                    (begin + row for row in rows), images, scores.cpu(), known.tolist(), strict=True
                )
            unread -= len(rows)
        if unread == len(sources):
            raise DataError(f"no image can be read; the last: {skipped[str(sources[-1])]}")


def open_scorer(
    model: PathLike | nn.Module, architecture: Architecture, unknown: float | None = None
) -> Scorer:
    """Open a file that `learn` or `run` wrote, or what `growkit.load` made of one."""
    opened, start, _, _ = open_model(model, architecture)
    if isinstance(opened, Classifier):
        scorer = Scorer(opened, opened.classes, opened.preprocessing)
        scorer.threshold = None if unknown is None else opened.fitted_familiarity().threshold(unknown)
        return scorer
    name = "this model" if opened is model else model
    if start.classes and not start.preprocessing:
        raise ConfigError(
            f"{name} was trained on your own datasets and transforms; open it with growkit.load"
        )
    if not (start.classes and start.preprocessing):
        raise ConfigError(f"{name} names no classes; teach it some with `growkit learn`")
    if unknown is not None:
        raise ConfigError(
            f"{name} keeps no statistics to tell unknown images by; `growkit learn` makes those"
        )
    return Scorer(opened, start.classes, start.preprocessing)
