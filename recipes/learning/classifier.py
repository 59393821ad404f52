"""A backbone, a linear head on its features, and what the next lesson needs of the earlier ones."""

from typing import Any, Literal, NamedTuple

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.calibration import evened
from growkit.recipes.learning.familiarity import Familiarity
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
VERSION = 2


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1, 2] = 2
    method: Literal[*METHODS]  # type: ignore[valid-type]
    classes: list[str] = []
    preprocessing: Preprocessing
    taps: list[Tap] = Field(min_length=1, max_length=64)
    interpolate_pos_encoding: bool = False
    lessons: int = Field(default=0, ge=0)
    calibrated: bool = False
    # The arguments of `calibration.evened`.
    power: float = Field(default=0.0, ge=0, le=1)
    spread: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    # Whether the file is only for use, and lacks what a further lesson needs.
    final: bool = False


class Seen(NamedTuple):
    """Two hashes of each image that was learned, of its file and of its pixels, with its class."""

    keys: torch.Tensor
    labels: torch.Tensor
    # True for those of a version 1 file, which has the hashes of its held-out images only.
    is_sample: torch.Tensor

    @classmethod
    def sample(cls, held_out: HeldOut) -> "Seen":
        return cls(held_out.keys, held_out.labels, torch.ones_like(held_out.keys, dtype=torch.bool))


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
        self.statistics, self.held_out, self.seen = statistics, held_out, Seen.sample(held_out)
        # Fitted when it is first asked for, unless the file has it.
        self.familiarity: Familiarity | None = None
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
        return self.logits(self.features(inputs))

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        logits = Head(self.centre, self.weight, self.bias)(features)
        return evened(logits, self.description.power, self.description.spread)

    def fitted_familiarity(self) -> Familiarity:
        self.familiarity = self.familiarity or Familiarity.fit(self.statistics, self.held_out)
        return self.familiarity

    def names_by_key(self) -> dict[int, str]:
        """The class of each image that is known to have been learned, by its hashes."""
        return {
            key: self.classes[n]
            for key, n in zip(self.seen.keys.tolist(), self.seen.labels.tolist(), strict=True)
        }

    def images_by_class(self) -> torch.Tensor:
        return self.statistics.counts + self.held_out.labels.bincount(minlength=len(self.classes))

    def check_not_final(self) -> None:
        if self.description.final:
            raise ConfigError("this classifier was exported for use only; take the file that `learn` wrote")

    def forget_single_images(self) -> None:
        """Move the held-out features into the statistics, and drop every hash."""
        self.fitted_familiarity()
        self.statistics.add(self.held_out.features, self.held_out.labels)
        self.held_out = HeldOut.empty(len(self.centre))
        self.seen = Seen.sample(self.held_out)

    def set_head(self, head: Head) -> None:
        self.centre, self.weight, self.bias = (tensor.to(self.centre.device) for tensor in head)

    def labels_for(self, names: list[str]) -> list[int]:
        """The label of each name. New names become new classes, after the known ones."""
        known = set(self.classes)
        added = [name for name in dict.fromkeys(names) if name not in known]
        self.classes.extend(added)
        self.statistics = self.statistics.with_classes(len(added))
        weight = torch.cat([self.weight, self.weight.new_zeros(len(added), self.weight.shape[1])])
        self.set_head(Head(self.centre, weight, torch.cat([self.bias, self.bias.new_zeros(len(added))])))
        labels = {name: label for label, name in enumerate(self.classes)}
        return [labels[name] for name in names]

    def checkpoint_parts(self) -> tuple[nn.Module, Tensors, dict[str, Any]]:
        """What `growkit.save` writes: the network, further tensors and notes."""
        if not len(set(self.classes)) == len(self.classes) == len(self.bias):
            raise ConfigError("each class needs a name of its own; `growkit classes` merges and removes them")
        tensors = {
            **{f"side/{index}": weight for index, weight in enumerate(self.features.sides) if len(weight)},
            **({} if self.features.projection is None else {"projection": self.features.projection}),
            **{f"head/{name}": getattr(self, name) for name in Head._fields},
        }
        records: dict[str, Any] = {"familiarity": self.familiarity} if self.familiarity else {}
        if not self.description.final:
            scatter, records["held_out"], records["seen"] = self.statistics.scatter, self.held_out, self.seen
            triangle = scatter if scatter.ndim == 1 else torch.cat([row[i:] for i, row in enumerate(scatter)])
            tensors |= {"counts": self.statistics.counts, "means": self.statistics.means, "scatter": triangle}
        tensors |= {
            f"{key}/{name}": t for key, record in records.items() for name, t in record._asdict().items()
        }
        extras = {f"{KIND}/{name}": tensor for name, tensor in tensors.items()}
        return self.features.backbone, extras, {KIND: self.description.model_dump(mode="json")}
