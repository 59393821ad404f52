"""SparseGrow as a recipe: `growkit.SparseGrow`, driven by the trainer."""

from collections.abc import Callable
from typing import Any

import torch
from growkit.recipes.methods.base import Batches, Method, Setup
from growkit.recipes.networks import head_of
from torch import nn

from growkit.reporting.report import Report
from growkit.sparse.freezing import tracking_norms
from growkit.sparse.gate import State
from growkit.sparse.sparsegrow import SparseGrow

# The density is reached after this share of a task; the rest of it tunes what is left.
_RAMP_SHARE = 0.6
_LARGEST_GRADIENT = 1.0


class SparseGrowMethod(Method):
    warms_up_whole = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.sparse = self.make_sparse()
        self.has_norms = bool(tracking_norms(self.model))
        if self.config.preserve:
            self.sparse.preserve(self.config.preserve, skip=head_of(self.model))

    def options(self) -> dict[str, Any]:
        config = self.config
        return {
            "alpha": config.alpha,
            "density": config.density,
            "reading": config.reading,
            "freeze_statistics": config.batchnorm == "eval",
            "seed": config.seed,
        }

    def make_sparse(self) -> SparseGrow:
        return SparseGrow(self.model, self.setup.optimizer, **self.options())

    def begin_epoch(self, task: int, epoch: int | None, steps: int) -> None:
        self.sparse.ramp_steps = max(1, int(_RAMP_SHARE * steps))

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = super().loss(network, x, y)
        return loss + self.sparse.penalty() if self.sparse.alpha else loss

    def before_step(self) -> None:
        # With frozen statistics BatchNorm no longer tames a step, and a new task's first ones diverge.
        if self.has_norms and self.sparse.freezes_statistics and self.sparse.tasks:
            nn.utils.clip_grad_norm_(self.model.parameters(), _LARGEST_GRADIENT)

    def after_replay(self) -> None:
        self.sparse.count_step()

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task()

    def grow(self, example: torch.Tensor, **options: Any) -> Report:
        return self.sparse.expand(example, **options)

    def is_short(self) -> bool:
        return bool(self.sparse.shortages())

    def grow_as_needed(self, example: torch.Tensor, budget: int) -> list[Report]:
        return self.sparse.auto_expand(example, budget)

    def keep_ratio(self) -> float:
        return self.sparse.keep_ratio()

    def used_parameters(self) -> int:
        return super().used_parameters() - sum(pruner.free_count for pruner in self.sparse.pruners.values())

    def state(self) -> tuple[State, dict[str, Any]]:
        extras, notes = self.sparse.state()
        return extras, {**notes, "ramp_steps": self.sparse.ramp_steps}

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        self.sparse.load_state(extras, notes)
        self.sparse.ramp_steps = notes["ramp_steps"]
