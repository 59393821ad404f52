"""The methods of `growkit learn` in a run: each task is one lesson, and the trainer has no epoch to do."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.engine import Engine
from growkit.recipes.learning.examples import Examples
from growkit.recipes.learning.lesson import Position, conclude, study
from growkit.recipes.learning.start import new_classifier
from growkit.recipes.learning.storage import restore
from growkit.recipes.scenarios.pixels import Pixels
from growkit.recipes.training.method import Batches, Method, Setup
from torch import nn

from growkit.sparse.gate import State


class ClosedForm(Method):
    growths = ("none",)

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"growth": "none"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.epochs, self.device = 0, setup.example.device
        self.pixels = Pixels(self.config.pixels, setup.scenario.start, self.device)
        self.classifier: Classifier | None = None

    def end_task(self, sample: Callable[[], Batches]) -> None:
        position, seed = Position(), self.config.seed
        data = self.training_data(self.classifier.description.lessons if self.classifier else 0)
        if self.classifier is None:
            example = self.pixels(data.images[:3])
            self.classifier, position.must_adapt, _ = new_classifier(
                self.model, self.name, self.pixels.preprocessing(example), example, seed
            )
            self.classifier.labels_for(self.setup.scenario.classes)
        digests = (hashlib.sha256(image.tobytes()).digest() for image in data.images.numpy())
        keys = torch.tensor([int.from_bytes(digest[:8], signed=True) for digest in digests])
        examples = Examples(data.labels, keys, lambda rows: (self.pixels(data.images[rows]), rows))
        for _ in study(self.classifier, examples, Engine(self.device, self.config.bf16), position, seed):
            pass
        conclude(self.classifier)

    def predictor(self) -> nn.Module:
        return self.classifier or self.model

    def used_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.predictor().parameters())

    def state(self) -> tuple[State, dict[str, Any]]:
        return self.classifier.checkpoint_parts()[1:] if self.classifier else ({}, {})

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        self.classifier = restore(self.model, extras, notes).to(self.device)
