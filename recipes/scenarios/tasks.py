"""What a scenario is made of. Images stay bytes until a batch is taken."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from growkit.recipes.images.preprocessing import Pixels, Preprocessing
from growkit.recipes.opening import Start

if TYPE_CHECKING:
    from growkit.recipes.scenarios.datasets import Samples

# From some of a split's `images` to a tensor or an `Example` for the model.
Loader = Callable[[torch.Tensor], Any]


@dataclass(frozen=True)
class Split:
    # uint8, as (images, channels, height, width). Until a set of files is decoded, each file's hash. For
    # the user's own datasets, each sample's number.
    images: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: torch.Tensor) -> Split:
        return Split(self.images.index_select(0, rows), self.labels.index_select(0, rows))


@dataclass(frozen=True)
class ImageSet:
    name: str
    train: Split
    test: Split
    # Whether the user has made it a task, by a folder of its own.
    is_task: bool = False
    # For a set of files: each by its hash.
    files: dict[int, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """One task's images. They are permuted on demand, so that fifty tasks can share one set."""

    name: str
    unpermuted_train: Split
    unpermuted_test: Split
    permutation: torch.Tensor | None = None

    def _permuted(self, split: Split) -> Split:
        if self.permutation is None:
            return split
        # On bytes, numpy's `take` is twice as fast as torch's `gather`.
        pixels = split.images.flatten(2).numpy().take(self.permutation.numpy(), axis=2)
        return Split(torch.from_numpy(pixels).view(split.images.shape), split.labels)

    def train(self) -> Split:
        return self._permuted(self.unpermuted_train)

    @cached_property
    def test(self) -> Split:
        return self._permuted(self.unpermuted_test)

    @cached_property
    def classes(self) -> torch.Tensor:
        return self.unpermuted_train.labels.unique()


@dataclass(frozen=True)
class Scenario:
    tasks: list[Task]
    # One head serves all tasks; these name its outputs.
    classes: list[str]
    start: Start
    # What makes the model's inputs of a split's `images`.
    source: Preprocessing | Samples
    # Of the data, so that a run is never continued or scored on other images unawares.
    checksum: int
    # What result.json says of images that were copies.
    remarks: dict[str, int | bool]

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.source if isinstance(self.source, Preprocessing) else None

    def loader(
        self, device: torch.device | str = "cpu", layout: torch.memory_format = torch.contiguous_format
    ) -> Loader:
        if isinstance(self.source, Preprocessing):
            return Pixels(self.source, device, layout)
        return partial(self.source.inputs, device=device)
