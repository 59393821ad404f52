"""Score a model on test sets, always in float32 and without changing it."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from growkit.recipes.scenarios.pixels import Pixels
from growkit.recipes.scenarios.tasks import Split
from growkit.recipes.training.method import logits
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.tensors import seeded


class _BatchStatistics(TorchFunctionMode):
    """BatchNorm normalises by the batch that it is given, and leaves its running statistics alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A lone value has no statistics.
        if func is nn.functional.batch_norm and args[0].numel() > args[0].shape[1]:
            kept = {key: kwargs[key] for key in ("weight", "bias", "eps")}
            return func(args[0], None, None, training=True, **kept)
        return func(*args, **(kwargs or {}))


def has_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())


def sampled(split: Split, count: int, every_class: bool = False) -> Split:
    """In a fixed random order, since a folder's images come sorted by class."""
    rows = torch.randperm(len(split), generator=seeded("sample"))[:count].to(split.labels.device)
    missing = set(split.labels.unique().tolist()) - set(split.labels[rows].tolist()) if every_class else ()
    return split[torch.cat([rows, *((split.labels == label).nonzero()[0] for label in sorted(missing))])]


def batches(split: Split, pixels: Pixels, size: int = 256) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    count = math.ceil(len(split) / size)
    for images, labels in zip(
        split.images.tensor_split(count), split.labels.tensor_split(count), strict=True
    ):
        x = pixels(images)
        yield x, labels.to(x.device)


@torch.no_grad()
def answers(
    model: nn.Module, split: Split, pixels: Pixels, statistics_batch: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and the labels. With `statistics_batch`, BatchNorm uses test batches of that size."""
    model.eval()
    if statistics_batch:
        split = sampled(split, len(split))
    # Convolutions run best on small batches, and a routed model on large ones.
    size = statistics_batch or (256 if any(isinstance(m, nn.Conv2d) for m in model.modules()) else 5000)
    with _BatchStatistics() if statistics_batch else nullcontext():
        outputs = torch.cat([logits(model, x) for x, _ in batches(split, pixels, size)])
    return outputs, split.labels.to(outputs.device)


def accuracy(outputs: torch.Tensor, labels: torch.Tensor, classes: torch.Tensor | None = None) -> float:
    """Among `classes` alone, if given."""
    picked = outputs.argmax(1) if classes is None else classes[outputs[:, classes].argmax(1)]
    return int((picked == labels).sum()) / len(labels)
