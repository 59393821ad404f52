"""SparseGrow as a recipe: `growkit.SparseGrow`, driven by the trainer."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from growkit.recipes.config.shared import Config, setting
from growkit.recipes.training.method import Batches, Method, Setup
from growkit.recipes.training.networks import head_of
from torch import nn

from growkit.reporting.report import Report
from growkit.sparse.sparsegrow import SparseGrow
from growkit.sparse.state import State
from growkit.sparse.statistics import tracking_norms

# The density is reached after this share of a task; the rest of it tunes what is left.
_RAMP_SHARE = 0.6
_LARGEST_GRADIENT = 1.0
# The share of a pretrained model's weights that a method keeps if it can't grow room for new tasks.
_PRESERVED = 0.7
_OTHER_GROWTH = {"growth", "init", "channels", "grow_after", "warmup_epochs"}
_CONVOLUTIONAL = {"lr": 0.05, "later_lr": 0.1, "threshold_mode": "learned", "freeze_statistics": False}


class SparseSettings(Config):
    alpha: float | None = setting(None, "Sparse methods: the weight of the threshold penalty.", low=0)
    density: float | None = setting(None, "Instead of alpha: the share a task keeps.", low=1e-6, high=1)
    threshold_mode: Literal["ramp", "learned"] = setting("ramp", "What moves the thresholds.")
    preserve: float = setting(0.0, "Sparse methods: the share of pretrained weights to keep.", high=1)
    freeze_statistics: bool = setting(True, "Sparse methods: BatchNorm's statistics stay after task 1.")
    literal: bool = setting(False, "Sparse methods: as the paper has it, with clipping.", missing=True)

    def conflicts(self) -> dict[str, Any]:
        return super().conflicts() | {
            "give alpha or density, not both": self.alpha is not None and self.density is not None,
            "preserve is for pretrained models": self.preserve and not self.is_pretrained,
        }


def unless_alpha(config: SparseSettings, density: float) -> dict[str, Any]:
    """A default density, as a share of what a pretrained model leaves free."""
    share = round(density * (1 - _PRESERVED), 4) if config.preset == "pretrained" else density
    return {"density": share} if config.alpha is None else {}


def keeping_pretrained(config: SparseSettings, can_grow: bool) -> dict[str, Any]:
    """The defaults that keep a pretrained model's weights: all of them, where new channels can learn."""
    if config.preset != "pretrained":
        return {}
    grows = can_grow and (config.growth == "auto" or not config.model_fields_set & _OTHER_GROWTH)
    if grows and not config.literal:
        return {"preserve": 1.0, "growth": "auto", "warmup_epochs": 0}
    return {"preserve": _PRESERVED}


class SparseGrowMethod(Method):
    name = "sparsegrow"
    Settings = SparseSettings
    growths: ClassVar[tuple[str, ...]] = (*Method.growths, "auto")
    warms_up_whole = True

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        tasks, is_convolutional = (
            max(config.tasks or 5, 4),
            config.preset == "convolutional" and not config.literal,
        )
        # All tasks together take four fifths of the weights. Of a few on a ResNet, the first ones take more.
        density = round((1.4 if is_convolutional and tasks <= 5 else 0.8) / tasks, 4)
        usual = {"growth": "widen", "warmup_epochs": 1, **unless_alpha(config, density)}
        usual |= _CONVOLUTIONAL if is_convolutional else {}
        return usual | keeping_pretrained(config, "auto" in cls.growths)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.sparse = self.make_sparse()
        self.has_norms = bool(tracking_norms(self.model))
        self.grows_first = bool(self.config.preserve) and not self.config.literal
        if self.config.preserve and not setup.resumes:
            self.sparse.preserve(self.config.preserve, skip=head_of(self.model))

    def options(self) -> dict[str, Any]:
        config = self.config
        return {
            "alpha": config.alpha,
            "density": config.density,
            "threshold_mode": config.threshold_mode,
            "freeze_statistics": config.freeze_statistics and config.batchnorm == "eval",
            "literal": config.literal,
            "seed": config.seed,
        }

    def make_sparse(self) -> SparseGrow:
        return SparseGrow(self.model, self.optimizer, **self.options())

    def begin_epoch(self, task: int, epoch: int | None, steps: int) -> None:
        self.sparse.ramp_steps = max(1, int(_RAMP_SHARE * steps))

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = super().loss(network, x, y)
        return loss + self.sparse.penalty() if self.sparse.alpha else loss

    def before_step(self) -> None:
        # With frozen statistics BatchNorm no longer tames a step, and a new task's first ones diverge.
        if self.config.literal and self.sparse.has_frozen_statistics:
            nn.utils.clip_grad_norm_(self.model.parameters(), _LARGEST_GRADIENT)

    def after_replay(self) -> None:
        self.sparse.count_step()

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task(sample() if self.has_norms else None)

    def grow(self, example: torch.Tensor, **options: Any) -> Report:
        return self.sparse.expand(example, **options)

    def used_parameters(self) -> int:
        return super().used_parameters() - sum(pruner.free_count for pruner in self.sparse.pruners.values())

    def extra_results(self, tests: Callable[[int], Batches]) -> dict[str, Any]:
        return {"free": self.sparse.free()}

    def state(self) -> tuple[State, dict[str, Any]]:
        extras, notes = self.sparse.state()
        return extras | super().state()[0], {**notes, "ramp_steps": self.sparse.ramp_steps}

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        super().load_state(extras, notes)
        self.sparse.load_state(extras, notes)
        self.sparse.ramp_steps = notes["ramp_steps"]
