"""PackNet (Mallya and Lazebnik 2018): train, prune once, retrain, freeze. The whole network predicts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from growkit.recipes.methods.sparsegrow import SparseGrowMethod, keeping_pretrained
from growkit.recipes.training.method import Batches, Method, Setup

from growkit.api.carry import carry
from growkit.reporting.report import Report
from growkit.sparse.pruner import largest
from growkit.sparse.state import State


class PackNet(SparseGrowMethod):
    """Prunes by magnitude once a task. SparseGrow, with thresholds of zero, does the freezing."""

    name = "packnet"
    growths = Method.growths
    stored = ("kept",)
    # False for the entries that this task has pruned.
    kept: State

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return keeping_pretrained(config, can_grow=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.epochs += math.ceil(self.epochs / 2)

    def options(self) -> dict[str, Any]:
        return {**super().options(), "alpha": 0.0, "density": None, "threshold_mode": "ramp"}

    def begin_epoch(self, task: int, epoch: int | None, steps: int) -> None:
        if epoch == self.config.epochs:
            left = len(self.setup.scenario.tasks) - task
            for name, pruner in self.sparse.pruners.items():
                magnitudes = pruner.parameter.detach().abs() * ~pruner.preserved
                large = largest(magnitudes, math.ceil(pruner.free_count / left))
                self.kept[name] = large | pruner.preserved
            self.after_step()

    def after_step(self) -> None:
        for name, kept in self.kept.items():
            self.sparse.pruners[name].parameter.detach().mul_(kept)

    def end_task(self, sample: Callable[[], Batches]) -> None:
        super().end_task(sample)
        self.kept = {}

    def grow(self, example: torch.Tensor, **options: Any) -> Report:
        grown = super().grow(example, **options)
        self.kept = {
            name: kept for name, kept in carry(self.model, self.kept, 1).items() if name in self.kept
        }
        return grown
