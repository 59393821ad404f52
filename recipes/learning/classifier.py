"""A backbone, a linear head on its features, and what the next lesson needs of the earlier ones."""

from typing import Any, Literal

import torch
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.features import Features
from growkit.recipes.learning.held_out import HeldOut
from growkit.recipes.learning.taps import Tap
from growkit.recipes.learning.variants import METHODS
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from growkit.sparse.feature_statistics import Head, Statistics
from growkit.store.metadata import Tensors

# The entry in a checkpoint's notes. docs/classifier-format.md describes it.
KIND = "classifier"
VERSION = 1


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    method: Literal[*METHODS]  # type: ignore[valid-type]
    classes: list[str] = []
    preprocessing: Preprocessing
    taps: list[Tap] = Field(min_length=1, max_length=64)
    interpolate_pos_encoding: bool = False
    lessons: int = Field(default=0, ge=0)
    calibrated: bool = False


class Classifier(nn.Module):
    """Takes images as its backbone does, normalised, and returns a calibrated logit for each of `classes`."""

    centre: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    def __init__(
        self,
        description: Description,
        features: Features,
        head: Head,
        statistics: Statistics,
        held_out: HeldOut,
    ) -> None:
        super().__init__()
        self.description, self.features = description, features
        # These stay on the CPU. The statistics leave out the held-out images, and the head includes them.
        self.statistics, self.held_out = statistics, held_out
        for name, tensor in head._asdict().items():
            self.register_buffer(name, tensor)
        self.eval()

    @property
    def classes(self) -> list[str]:
        return self.description.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.description.preprocessing

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return Head(self.centre, self.weight, self.bias)(self.features(inputs))

    def set_head(self, head: Head) -> None:
        self.centre, self.weight, self.bias = (tensor.to(self.centre.device) for tensor in head)

    def labels_for(self, names: list[str]) -> list[int]:
        """The label of each name. New names become new classes, after the known ones."""
        known = set(self.classes)
        added = [name for name in names if name not in known]
        self.classes.extend(added)
        self.statistics = self.statistics.with_classes(len(added))
        weight = torch.cat([self.weight, self.weight.new_zeros(len(added), self.weight.shape[1])])
        self.set_head(Head(self.centre, weight, torch.cat([self.bias, self.bias.new_zeros(len(added))])))
        labels = {name: label for label, name in enumerate(self.classes)}
        return [labels[name] for name in names]

    def checkpoint_parts(self) -> tuple[nn.Module, Tensors, dict[str, Any]]:
        """What `growkit.save` writes: the network, further tensors and notes."""
        scatter = self.statistics.scatter
        tensors = {
            **{f"side/{index}": weight for index, weight in enumerate(self.features.sides) if len(weight)},
            **({} if self.features.projection is None else {"projection": self.features.projection}),
            **{f"head/{name}": getattr(self, name) for name in Head._fields},
            "counts": self.statistics.counts,
            "means": self.statistics.means,
            "scatter": scatter
            if scatter.ndim == 1
            else torch.cat([row[i:] for i, row in enumerate(scatter)]),
            **{f"held_out/{name}": column for name, column in self.held_out._asdict().items()},
        }
        extras = {f"{KIND}/{name}": tensor for name, tensor in tensors.items()}
        return self.features.backbone, extras, {KIND: self.description.model_dump(mode="json")}
