"""A run's measurements, always in float32 and without changing the model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from growkit.recipes.scenarios.tasks import Loader, Split
from growkit.recipes.training.method import Method, logits
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.tensors import seeded
from growkit.trace.example import Example


class _BatchStatistics(TorchFunctionMode):
    """BatchNorm normalises by the batch that it is given, and leaves its running statistics alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A lone value has no statistics.
        if func is nn.functional.batch_norm and args[0].numel() > args[0].shape[1]:
            kept = {key: kwargs[key] for key in ("weight", "bias", "eps")}
            return func(args[0], None, None, training=True, **kept)
        return func(*args, **(kwargs or {}))


def sampled(split: Split, count: int, every_class: bool = False) -> Split:
    """So many images in a fixed random order, since a folder's images come sorted by class."""
    rows = torch.randperm(len(split), generator=seeded("sample"))[:count].to(split.labels.device)
    missing = set(split.labels.unique().tolist()) - set(split.labels[rows].tolist()) if every_class else ()
    return split[torch.cat([rows, *((split.labels == label).nonzero()[0] for label in sorted(missing))])]


def batches(split: Split, pixels: Loader, size: int = 256) -> Iterator[tuple[Any, torch.Tensor]]:
    count = math.ceil(len(split) / size)
    for x, y in zip(
        map(pixels, split.images.tensor_split(count)), split.labels.tensor_split(count), strict=True
    ):
        yield x, y.to(Example.of(x).tensors()[0].device)


def accuracy(outputs: torch.Tensor, labels: torch.Tensor, classes: torch.Tensor | None = None) -> float:
    """The share that is labelled right, choosing among `classes` alone if given."""
    picked = outputs.argmax(1) if classes is None else classes[outputs[:, classes].argmax(1)]
    return int((picked == labels).sum()) / len(labels)


def summarise(matrix: Sequence[Sequence[float]], untrained: Sequence[float]) -> dict[str, float]:
    """The measures of Lopez-Paz and Ranzato (2017). matrix[i][j] is the accuracy on task j after task i."""
    earlier = range(len(matrix) - 1)
    return {
        "aac": fmean(matrix[-1]),
        "bwt": fmean([matrix[-1][i] - matrix[i][i] for i in earlier] or [0]),
        "fwt": fmean([matrix[i][i + 1] - untrained[i + 1] for i in earlier] or [0]),
        # A method that learns nothing forgets nothing, so BWT means little without this.
        "just_learned": fmean(row[i] for i, row in enumerate(matrix)),
    }


class Scorer:
    def __init__(self, method: Method) -> None:
        self.method, self.config, self.pixels = method, method.config, method.setup.pixels
        self.tasks = method.setup.scenario.tasks
        modes = sorted(("eval", "batch"), key=self.config.batchnorm.__ne__)
        has_batchnorm = any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) for m in method.model.modules())
        # The ways to run BatchNorm; the first is the main result.
        self.modes = modes[: 1 + self.config.both_batchnorms] if has_batchnorm else ["eval"]
        self._last_row: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._probed: dict[tuple[int, int], list[float]] = {}

    @torch.no_grad()
    def _answers(self, model: nn.Module, split: Split, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the labels. In the mode "batch", BatchNorm uses the statistics of test batches."""
        # Convolutions run best on small batches, and a routed model on large ones.
        size = 256 if any(isinstance(m, nn.Conv2d) for m in model.eval().modules()) else 5000
        size = size if self.method.setup.scenario.preprocessing else 4 * self.config.batch_size
        if mode == "batch":
            split, size = sampled(split, len(split)), self.config.batch_size
        with _BatchStatistics() if mode == "batch" else nullcontext():
            outputs = torch.cat([logits(model, x) for x, _ in batches(split, self.pixels, size)])
        return outputs, split.labels.to(outputs.device)

    def rows(self, model: nn.Module) -> dict[str, list[float]]:
        """For each mode, the accuracy on every task."""
        found = {mode: [self._answers(model, task.test, mode) for task in self.tasks] for mode in self.modes}
        self._last_row = found[self.modes[0]]
        return {mode: [accuracy(*pair) for pair in pairs] for mode, pairs in found.items()}

    def probe(self, task: int, finished: int) -> list[float]:
        """Estimate the accuracy on each task so far; on an unfinished one, that of the model in training."""
        count = max(100, self.config.probe_size // (task + 1))

        def score(model: nn.Module, indices: range) -> list[float]:
            samples = (sampled(self.tasks[index].test, count) for index in indices)
            return [accuracy(*self._answers(model, sample, self.modes[0])) for sample in samples]

        if not (self.method.has_fixed_predictor and (finished, count) in self._probed):
            self._probed[finished, count] = (
                score(self.method.predictor(), range(finished)) if finished else []
            )
        return self._probed[finished, count] + score(self.method.model, range(finished, task + 1))

    @torch.no_grad()
    def details(self) -> dict[str, Any]:
        """The final model's accuracy by class, and on each task when the task is given."""
        if not self._last_row:
            self.rows(self.method.predictor())
        given = []
        for index, (task, (outputs, labels)) in enumerate(zip(self.tasks, self._last_row, strict=True)):
            if own := self.method.task_predictor(index):
                outputs = torch.cat([own(x) for x, _ in batches(task.test, self.pixels)])
                labels = task.test.labels.to(outputs.device)
            given.append(accuracy(outputs, labels, task.classes.to(outputs.device)))
        outputs, labels = map(torch.cat, zip(*self._last_row, strict=True))
        classes = range(len(self.method.setup.scenario.classes))
        by_class = [
            accuracy(outputs[rows], labels[rows]) if (rows := labels == c).any() else None for c in classes
        ]
        return {"task_incremental": {"aac": fmean(given), "accuracy": given}, "class_accuracy": by_class}
