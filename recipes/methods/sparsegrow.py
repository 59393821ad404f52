"""SparseGrow as a recipe: `growkit.SparseGrow`, driven by the trainer."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from growkit.recipes.config.shared import Config, setting
from growkit.recipes.training.method import Batches, Method, Setup
from growkit.recipes.training.networks import head_of
from torch import nn

from growkit.reporting.report import Report
from growkit.sparse.gate import State
from growkit.sparse.sparsegrow import SparseGrow

# The density is reached after this share of a task; the rest of it tunes what is left.
_RAMP_SHARE = 0.6
_LARGEST_GRADIENT = 1.0
# The share of a pretrained model's weights that the pruning methods keep.
_PRESERVED = 0.7


class SparseSettings(Config):
    alpha: float | None = setting(None, "Sparse methods: the weight of the threshold penalty.", low=0)
    density: float | None = setting(None, "Instead of alpha: the share a task keeps.", low=1e-6, high=1)
    threshold_mode: Literal["ramp", "learned"] = setting("ramp", "What moves the thresholds.", key="reading")
    preserve: float = setting(0.0, "Sparse methods: the share of pretrained weights to keep.", high=1)

    def conflicts(self) -> dict[str, Any]:
        return super().conflicts() | {
            "give alpha or density, not both": self.alpha is not None and self.density is not None,
            "preserve is for pretrained models": self.preserve and not self.is_pretrained,
        }


def unless_alpha(config: SparseSettings, density: float) -> dict[str, Any]:
    """A default density, as a share of what a pretrained model leaves free."""
    share = round(density * (1 - _PRESERVED), 4) if config.is_pretrained else density
    return {"density": share} if config.alpha is None else {}


class SparseGrowMethod(Method):
    name = "sparsegrow"
    Settings = SparseSettings
    growths: ClassVar[tuple[str, ...]] = (*Method.growths, "auto")
    pretrained_defaults: ClassVar[dict[str, Any]] = {"preserve": _PRESERVED}
    warms_up_whole = True

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        # All tasks together take four fifths of the weights.
        density = round(0.8 / max(config.tasks or 5, 4), 4)
        return {"growth": "widen", "warmup_epochs": 1, **unless_alpha(config, density)}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.sparse = self.make_sparse()
        if self.config.preserve and not setup.resumes:
            self.sparse.preserve(self.config.preserve, skip=head_of(self.model))

    def options(self) -> dict[str, Any]:
        config = self.config
        return {
            "alpha": config.alpha,
            "density": config.density,
            "threshold_mode": config.threshold_mode,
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
        if self.sparse.has_frozen_statistics:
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
