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


def sampled(split: Split, count: int) -> Split:
    """In a fixed random order, since a folder's images come sorted by class."""
    return split[torch.randperm(len(split), generator=seeded("sample"))[:count].to(split.labels.device)]


def batches(split: Split, pixels: Pixels, size: int = 256) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    count = math.ceil(len(split) / size)
    for images, labels in zip(
        split.images.tensor_split(count), split.labels.tensor_split(count), strict=True
    ):
        x = pixels(images)
        yield x, labels.to(x.device)


@torch.no_grad()
def accuracy(model: nn.Module, split: Split, pixels: Pixels, statistics_batch: int | None = None) -> float:
    """With `statistics_batch`, BatchNorm uses the statistics of test batches of that size."""
    model.eval()
    if statistics_batch:
        split = sampled(split, len(split))
    # Convolutions run best on small batches, and a routed model on large ones.
    size = statistics_batch or (256 if any(isinstance(m, nn.Conv2d) for m in model.modules()) else 5000)
    with _BatchStatistics() if statistics_batch else nullcontext():
        right = sum((logits(model, x).argmax(1) == y).sum() for x, y in batches(split, pixels, size))
    return int(right) / len(split)
