"""What a scenario is made of. Images stay bytes until a batch is taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from growkit.recipes.scenarios.start import Start


@dataclass(frozen=True)
class Split:
    # uint8, as (images, channels, height, width).
    images: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: torch.Tensor | slice) -> Split:
        return Split(self.images[chosen], self.labels[chosen])

    @staticmethod
    def join(splits: Sequence[Split]) -> Split:
        return Split(
            torch.cat([split.images for split in splits]), torch.cat([split.labels for split in splits])
        )


@dataclass(frozen=True)
class ImageSet:
    name: str
    train: Split
    test: Split
    # Whether the user has made it a task, by a folder of its own.
    is_task: bool = False


@dataclass(frozen=True)
class Task:
    """A view of a set, so that fifty permutations of it need not be held at once."""

    name: str
    source: ImageSet
    # In ascending order.
    train_rows: torch.Tensor
    test_rows: torch.Tensor
    permutation: torch.Tensor | None = None

    def _view(self, split: Split, rows: torch.Tensor) -> Split:
        images = split.images if len(rows) == len(split) else split.images.index_select(0, rows)
        if self.permutation is not None:
            # On bytes, numpy's `take` is twice as fast as torch's `gather`.
            pixels = images.flatten(2).numpy().take(self.permutation.numpy(), axis=2)
            images = torch.from_numpy(pixels).view(images.shape)
        return Split(images, split.labels[rows])

    def train(self) -> Split:
        return self._view(self.source.train, self.train_rows)

    @cached_property
    def test(self) -> Split:
        return self._view(self.source.test, self.test_rows)


@dataclass(frozen=True)
class Scenario:
    tasks: list[Task]
    # One head serves all tasks; these name its outputs.
    classes: list[str]
    start: Start
