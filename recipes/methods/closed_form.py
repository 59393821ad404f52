"""The methods of `growkit learn` in a run: each task is one lesson, and the trainer has no epoch to do."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from growkit.recipes.checksums import image_keys
from growkit.recipes.errors import ConfigError
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.lesson import Examples, Position, accumulate_features, fit_head
from growkit.recipes.learning.start import new_classifier
from growkit.recipes.learning.storage import restore
from growkit.recipes.learning.variants import METHODS
from growkit.recipes.training.method import Batches, Method, Setup
from torch import nn

from growkit.sparse.state import State


class ClosedForm(Method):
    growths = ("none",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not setup.scenario.preprocessing:
            raise ConfigError(f"{self.name} crops and scales images itself; give recipes.learn your datasets")
        self.preprocessing = setup.scenario.preprocessing
        self.epochs = 0
        self._keys = cache(lambda task: torch.tensor(image_keys(self.training_data(task).images)))
        self.classifier: Classifier | None = None

    def end_task(self, sample: Callable[[], Batches]) -> None:
        position, seed, scenario = Position(), self.config.seed, self.setup.scenario
        data = self.training_data(task := self.classifier.description.lessons if self.classifier else 0)
        keys = self._keys(task)
        # Tasks that share a class share its images, which count once. A run of version 2 goes on as it began.
        for earlier in range(task) if scenario.remarks else ():
            rows = (~torch.isin(keys, self._keys(earlier))).nonzero()[:, 0]
            data, keys = data[rows], keys[rows]
        if self.classifier is None:
            self.classifier, position = new_classifier(
                self.model, self.name, self.preprocessing, self.setup.pixels(data.images[:3]), seed
            )
            self.classifier.labels_for(scenario.classes)
        examples = Examples(data.labels, keys, lambda rows: (data.images[rows], rows))
        list(accumulate_features(self.classifier, examples, self.setup.machine, position, seed))
        fit_head(self.classifier)
        self.classifier.description.lessons += 1

    def final_model(self) -> nn.Module:
        """The classifier with the statistics of its classes, and nothing of any single image."""
        if self.classifier:
            self.classifier.forget_single_images()
        return self.predictor()

    def predictor(self) -> nn.Module:
        return self.classifier or self.model

    def used_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.predictor().parameters())

    def state(self) -> tuple[State, dict[str, Any]]:
        return self.classifier.checkpoint_parts()[1:] if self.classifier else ({}, {})

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        self.classifier = restore(self.model, extras, notes).to(self.setup.machine.device)


# Each is registered by its name.
for _name in METHODS:
    type(_name, (ClosedForm,), {"name": _name, "__module__": __name__})
