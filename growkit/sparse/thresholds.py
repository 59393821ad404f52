"""How the pruning thresholds move: by the gradient of a penalty, or on a schedule to a target density."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from growkit.sparse.pruner import Pruner

# With a target density, the thresholds are set again after this many steps.
_PRUNE_EVERY = 50


@dataclass
class Thresholds:
    alpha: float
    density: float | None
    ramp_steps: int
    mode: str
    # One density for every layer, however small.
    uniform: bool

    def budget(self, pruner: Pruner) -> int:
        """The weights that a task may keep in this layer."""
        assert self.density is not None
        return max(1 if self.uniform else pruner.least_budget(), round(self.density * pruner.first_size), 1)

    @property
    def are_learned(self) -> bool:
        return self.mode == "learned" and self.density is None

    def penalty(self, pruners: Collection[Pruner]) -> torch.Tensor:
        return torch.cat([pruner.threshold.flatten() for pruner in pruners]).neg().exp().sum() * self.alpha

    def read_gradients(self, pruners: Collection[Pruner], optimizer: Optimizer) -> None:
        # A GradScaler leaves unscaling, and skipping a step that overflowed, to a fused optimizer.
        for pruner in pruners if self.are_learned else ():
            pruner.read_gradient(getattr(optimizer, "grad_scale", None))

    def update(self, pruners: Collection[Pruner], optimizer: Optimizer) -> None:
        if self.density is None:
            groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
            overflow = getattr(optimizer, "found_inf", None)
            for pruner in pruners:
                if pruner.stepped and (group := groups.get(id(pruner.parameter))):
                    momentum = group.get("momentum", group.get("betas", (0.0,))[0])
                    pruner.update_threshold(self.alpha, group["lr"], momentum, overflow)

    def reset_empty_layers(self, pruners: Collection[Pruner]) -> None:
        for pruner in pruners if self.are_learned else ():
            if pruner.stepped:
                pruner.reset_if_empty()

    def follow_schedule(self, pruners: Collection[Pruner], steps: int, grown_at: int) -> None:
        if self.density is not None and steps % min(_PRUNE_EVERY, math.ceil(self.ramp_steps / 10)) == 0:
            for pruner in pruners:
                pruner.prune_to(
                    self.budget(pruner), steps / self.ramp_steps, (steps - grown_at) / self.ramp_steps
                )

    def finish(self, pruners: Collection[Pruner], steps: int) -> None:
        if self.density is None or not steps:
            return
        if steps < self.ramp_steps:
            warnings.warn(
                f"the task took {steps} steps and ramp_steps is {self.ramp_steps}, so its weights "
                "are cut to the density at once; lower ramp_steps",
                stacklevel=3,
            )
        for pruner in pruners:
            pruner.prune_to(self.budget(pruner), 1, float(pruner.untrained is None))
            pruner.restore()
