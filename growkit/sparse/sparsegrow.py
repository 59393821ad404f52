"""SparseGrow (Zhao et al.): sparse training, gradient gating and layer expansion, in the user's own loop."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.copying import copy_with
from growkit.apply.tensors import seeded
from growkit.errors import RequestError
from growkit.pipeline.analysis import core_of
from growkit.pipeline.growth import Growth
from growkit.plan.change import Change
from growkit.reporting.report import Report
from growkit.sparse import storage
from growkit.sparse.freezing import Freezer
from growkit.sparse.gate import Gate, State
from growkit.sparse.growth import Shortage, apply_growth, expand_full_layers, plan_growth, short_of_weights
from growkit.sparse.pruner import Pruner, unit_axis
from growkit.sparse.statistics import (
    bound_gradients,
    estimate_statistics,
    tame_dead_channels,
    thaw_statistics,
)
from growkit.sparse.thresholds import Thresholds
from growkit.trace.example import Examples

_PAPER_ALPHA = 1e-4


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise RequestError(f"{name} must be a number {bounds}; got {value!r}")


def _of_part(path: str) -> Any:
    """An attribute that lives in one of the parts."""
    part, name = path.split(".")
    return property(attrgetter(path), lambda self, value: setattr(getattr(self, part), name, value))


class SparseGrow:
    """Learn tasks in turn: each keeps a sparse share of the weights, which later tasks can't change.

    It works through hooks on the optimizer and the gradients; parameter names and the forward pass stay.
    Create it once the model is on its device.

    Args:
        alpha: The weight of the penalty that raises the thresholds; 1e-4 unless `density` is given.
        density: Instead of `alpha`, the share of a layer's weights that a task keeps; more in small ones.
        ramp_steps: With `density`, the optimizer steps over which a task gets there.
        threshold_mode: "ramp" overwrites pruned weights; "learned" only masks them, and the loss moves
            the thresholds. `reading` is another name for it.
        freeze_statistics: Once anything is preserved, BatchNorm uses and keeps its running statistics.
        literal: The paper's method as written, without the changes for small layers and BatchNorm.
        seed: For growth, and for units that are drawn again.
    """

    alpha: float = _of_part("_thresholds.alpha")
    density: float | None = _of_part("_thresholds.density")
    ramp_steps: int = _of_part("_thresholds.ramp_steps")
    threshold_mode = reading = _of_part("_thresholds.mode")
    literal: bool = _of_part("_thresholds.uniform")
    gates: dict[str, Gate] = _of_part("_freezer.gates")
    pruners: dict[str, Pruner] = _of_part("_freezer.pruners")
    has_frozen_statistics: bool = _of_part("_freezer.has_frozen_statistics")

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        alpha: float | None = None,
        *,
        density: float | None = None,
        ramp_steps: int = 500,
        threshold_mode: str | None = None,
        reading: str = "ramp",
        freeze_statistics: bool = True,
        literal: bool = False,
        seed: int = 0,
    ) -> None:
        if alpha is not None and density is not None:
            raise RequestError("give alpha or density, not both")
        if (mode := threshold_mode or reading) not in ("ramp", "learned"):
            raise RequestError(f"unknown threshold mode {mode!r}; choose from ramp, learned")
        if not isinstance(optimizer, Optimizer):
            raise RequestError(f"the optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        alpha = 0.0 if density is not None else _PAPER_ALPHA if alpha is None else alpha
        check_number("alpha", alpha, 0)
        check_number("ramp_steps", ramp_steps, 1)
        if density is not None:
            check_number("density", density, 1e-6, 1)
        self.model, self.optimizer, self.core = model, optimizer, core_of(model)
        if not self._optimized():
            raise RequestError(
                "the optimizer holds none of this model's parameters; make it from model.parameters()"
            )
        if any(parameter.is_complex() for parameter in self.core.parameters()):
            raise RequestError("complex parameters have no magnitude order to prune by")
        self._thresholds = Thresholds(alpha, density, ramp_steps, mode, uniform=literal)
        self.freezes_statistics, self.seed = freeze_statistics, seed
        # Finished tasks, steps in this one, and the step at which the model last grew.
        self.tasks = self.steps = self.grown_at = 0
        self._freezer = Freezer(self.core, self.make_gate)
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    @property
    def preserved(self) -> dict[str, torch.Tensor]:
        """For each parameter, the entries that no longer change."""
        return {name: gate.preserved.clone() for name, gate in self.gates.items()}

    @property
    def thresholds(self) -> dict[str, torch.Tensor]:
        """For each pruned weight, one threshold an output unit."""
        return {name: pruner.threshold.detach().flatten().clone() for name, pruner in self.pruners.items()}

    def keep_ratio(self) -> float:
        """The share of the prunable weights that is in use, by this task or an earlier one."""
        used = sum(((p.parameter != 0) | p.preserved).sum() for p in self.pruners.values())
        return float(used) / sum(p.parameter.numel() for p in self.pruners.values()) if self.pruners else 1.0

    def free(self) -> dict[str, float]:
        """For each weight, the share of its capacity that later tasks can still use."""
        return {name: p.free_count / p.parameter.numel() for name, p in self.pruners.items()}

    def penalty(self) -> torch.Tensor:
        """α·Σ exp(−t), to add to the loss. Zero with a target density."""
        if not self.alpha or not self.pruners:
            return next(self.core.parameters()).new_zeros(())
        return self._thresholds.penalty(self.pruners.values())

    def preserve(self, density: float = 1.0, *, skip: str | Sequence[str] = ()) -> None:
        """Keep what a pretrained model knows: every weight, or the largest `density` of each layer's.

        `skip` has glob patterns of layers that stay free, such as a new head.
        """
        check_number("density", density, 0, 1)
        patterns = [skip] if isinstance(skip, str) else skip
        for name, kept in self._freezer.prune_pretrained(density, patterns).items():
            self._preserve(name, kept)
        self._settle()

    def end_task(self, batches: Iterable[Any] | None = None) -> None:
        """Preserve what this task trained and kept, and start the thresholds again.

        `batches` gives inputs, or (inputs, labels), of the task. With BatchNorm, pass a thousand or so
        inputs: its statistics are then estimated again, for the pruned weights.
        """
        self._thresholds.finish(self.pruners.values(), self.steps)
        if self.steps and not (self.literal or self.has_frozen_statistics):
            estimate_statistics(self.core, () if batches is None else batches)
            if self.freezes_statistics:
                tame_dead_channels(self.core)
        # A model that comes trained and ends its first task at once is kept as it is.
        is_pretrained = not (self.tasks or self.steps or self._freezer.protected())
        for name, gate in self.gates.items():
            gate.stepped |= is_pretrained
            self._preserve(name, gate.trained())
            gate.stepped = False
        self.tasks, self.steps, self.grown_at = self.tasks + 1, 0, 0
        self._settle()

    def expand(self, example_inputs: Any, channels: int | None = None, **options: Any) -> Report:
        """Grow the model, optimizer, masks and thresholds in place, between tasks or within one.

        Takes the options of `growkit.expand` that say what grows and how. A group whose growth would
        rewrite a preserved value is held. Returns the report.
        """
        example = Examples.of(example_inputs)
        growth = self.plan(example, channels, **options)
        self.grow(example, growth)
        return growth.report

    def auto_expand(self, example_inputs: Any, max_parameters: int | None = None) -> list[Report]:
        """Between tasks, widen the groups whose layers are short of free capacity, within a budget.

        Returns a report for each group that grew, so an empty list if nothing had to or could.
        """
        if max_parameters is not None:
            check_number("max_parameters", max_parameters, 1)
        return expand_full_layers(self, Examples.of(example_inputs), max_parameters or math.inf)

    def export(self) -> nn.Module:
        """A plain copy of the model, which needs no growkit state and trains like any other."""
        plain = copy_with(self.core, {})
        thaw_statistics(plain)
        plain.zero_grad()
        return plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Weights, growth, masks and thresholds in one file, which `growkit.load` reads as a model too."""
        storage.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a saved state. The model must be at its original size; optimizer state is dropped."""
        storage.load(self, path)

    def close(self) -> None:
        """Remove every hook. The model and the optimizer are then plain again, and nothing is frozen."""
        for hook in self._hooks:
            hook.remove()
        self._freezer.release()

    # What follows connects the parts; the variants override some of it.

    def _optimized(self) -> set[str]:
        known = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        return {name for name, p in self.core.named_parameters() if id(p) in known}

    def make_gate(self, name: str, parameter: nn.Parameter) -> Gate:
        axis = unit_axis(self.core, name, parameter)
        return Gate(parameter) if axis is None else Pruner(parameter, axis, self.threshold_mode == "learned")

    def attach(self, change: Change | None = None) -> None:
        self._freezer.attach(change)

    def _preserve(self, name: str, entries: torch.Tensor) -> None:
        self.gates[name].preserve(entries)

    def _settle(self) -> None:
        has_past = bool(self.tasks or self._freezer.protected())
        self._freezer.freeze_statistics(self.freezes_statistics and has_past)

    def protected(self) -> list[str]:
        return self._freezer.protected()

    def plan(self, example: Examples, channels: int | None, **options: Any) -> Growth:
        return plan_growth(self, example, channels, {"seed": self.seed, **options})

    def grow(self, example: Examples, growth: Growth) -> None:
        apply_growth(self, example, growth)

    def shortages(self) -> dict[str, Shortage]:
        return short_of_weights(self, self._thresholds)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        # `args` starts with the optimizer itself.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._read_gradients()
            return None

        def closure_then_read() -> Any:
            loss = closure()
            self._read_gradients()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_read}

    def _read_gradients(self) -> None:
        for gate in self.gates.values():
            if gate.parameter.grad is not None:
                gate.stepped = True
        if self.has_frozen_statistics and not self.literal:
            bound_gradients(self.optimizer)
        self._thresholds.read_gradients(self.pruners.values(), self.optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Tensor operations alone, with no look at their values, so that a CUDA graph can hold them."""
        self._thresholds.update(self.pruners.values(), optimizer)
        for gate in self.gates.values():
            gate.restore()
        self._thresholds.reset_empty_layers(self.pruners.values())
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self.count_step()

    def count_step(self) -> None:
        """The part of a step that depends on its number. Call it after each replay of a captured step."""
        self.steps += 1
        if self.steps == 1 and self._freezer.protected():
            self._begin_later_task()
        for gate in self.gates.values():
            if gate.untrained is not None and gate.parameter.grad is not None:
                gate.untrained = None
        self._thresholds.follow_schedule(self.pruners.values(), self.steps, self.grown_at)

    def _begin_later_task(self) -> None:
        # The head's empty rows are classes still to come, and get gradient when they do.
        for name, pruner in list(self.pruners.items())[:-1]:
            if pruner.stepped:
                pruner.redraw_dead_units(seeded(self.seed, name, self.tasks))
        if self.pruners and max(self.free().values()) < 0.005:
            warnings.warn(
                "almost no weight is free for this task; raise alpha, set a density, or expand", stacklevel=2
            )

    def state(self) -> tuple[State, dict[str, Any]]:
        """What a checkpoint holds beside the model: tensors, and notes for its metadata."""
        return storage.gate_state(self)

    def check_state(self, extras: State, notes: dict[str, Any]) -> None:
        """Raise if what a variant has added to the state is damaged."""

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        """Take up a `state()`, over a model that has its growth and weights already."""
        storage.load_gate_state(self, extras, notes)
        self._settle()
