"""A run's measurements: the rows of the accuracy matrix, the probes between them, and the final details."""

from statistics import fmean
from typing import Any

import torch
from growkit.recipes.scenarios.tasks import Split
from growkit.recipes.training.evaluation import accuracy, answers, batches, has_batchnorm, sampled
from growkit.recipes.training.method import Method
from torch import nn


class Scorer:
    def __init__(self, method: Method) -> None:
        self.method, self.config, self.pixels = method, method.config, method.setup.pixels
        self.tasks = method.setup.scenario.tasks
        modes = sorted(("eval", "batch"), key=self.config.batchnorm.__ne__)
        # The ways to run BatchNorm; the first is the main result.
        self.modes = modes[: 1 + self.config.both_batchnorms] if has_batchnorm(method.model) else ["eval"]
        self._last_row: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._probed: dict[tuple[int, int], list[float]] = {}

    def _answers(self, model: nn.Module, split: Split, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
        return answers(model, split, self.pixels, self.config.batch_size if mode == "batch" else None)

    def rows(self, model: nn.Module) -> dict[str, list[float]]:
        """For each mode, the accuracy on every task."""
        found = {mode: [self._answers(model, task.test, mode) for task in self.tasks] for mode in self.modes}
        self._last_row = found[self.modes[0]]
        return {mode: [accuracy(*pair) for pair in pairs] for mode, pairs in found.items()}

    def probe(self, task: int, finished: int) -> list[float]:
        """The accuracy on each task so far. Until a task ends, it is the model in training that knows it."""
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
        """Of the final model: the accuracy by class, and on each task when the task is given."""
        if not self._last_row:
            self.rows(self.method.predictor())
        given = []
        for index, (task, (outputs, labels)) in enumerate(zip(self.tasks, self._last_row, strict=True)):
            if own := self.method.task_predictor(index):
                outputs = torch.cat([own(x) for x, _ in batches(task.test, self.pixels)])
                labels = task.test.labels.to(outputs.device)
            classes = task.source.train.labels[task.train_rows].unique().to(outputs.device)
            given.append(accuracy(outputs, labels, classes))
        outputs, labels = map(torch.cat, zip(*self._last_row, strict=True))
        classes = range(len(self.method.setup.scenario.classes))
        by_class = [
            accuracy(outputs[rows], labels[rows]) if (rows := labels == c).any() else None for c in classes
        ]
        return {"task_incremental": {"aac": fmean(given), "accuracy": given}, "class_accuracy": by_class}
