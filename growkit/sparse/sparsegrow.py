"""SparseGrow (Zhao et al.): sparse training, gradient gating and layer expansion, in the user's own loop."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.copying import copy_with
from growkit.apply.tensors import seeded
from growkit.errors import RequestError, refusing
from growkit.pipeline.analysis import core_of
from growkit.pipeline.commit import commit
from growkit.pipeline.growth import Growth, prepare
from growkit.plan.change import Change
from growkit.plan.patterns import matching
from growkit.reporting.report import Report
from growkit.sparse import storage
from growkit.sparse.batches import Batch, read_batch
from growkit.sparse.frozen import FrozenEntries
from growkit.sparse.growth import Shortage, expand_full_layers
from growkit.sparse.pruner import Pruner, largest, unit_axis
from growkit.sparse.state import ParameterState, State, dense_state, section
from growkit.sparse.statistics import (
    bound_gradients,
    estimate_statistics,
    keep_statistics,
    reset_zero_variances,
    tracking_norms,
)
from growkit.sparse.thresholds import Thresholds
from growkit.steps._flags import steps_from
from growkit.trace.example import Examples
from growkit.trace.tensors import named_tensors

# With a target density, the thresholds are set again after this many steps.
_PRUNE_EVERY = 50
# Weights are pruned together up to this many entries, which bounds the memory that a step borrows.
_BATCH_ENTRIES = 2**25
_PAPER_ALPHA = 1e-4


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise RequestError(f"{name} must be a number {bounds}; got {value!r}")


class SparseGrow:
    """Learn tasks in turn: each keeps a sparse share of the weights, which later tasks can't change.

    It works through hooks on the optimizer and the gradients; parameter names and the forward pass stay.
    Create it once the model is on its device.

    Args:
        alpha: The weight of the penalty that raises the thresholds; 1e-4 unless `density` is given.
        density: Instead of `alpha`, the share of a layer's weights that a task keeps; more in small ones.
        ramp_steps: With `density`, the optimizer steps over which a task gets there.
        threshold_mode: "ramp" overwrites pruned weights; "learned" only masks them, and the loss moves
            the thresholds.
        freeze_statistics: Once anything is preserved, BatchNorm uses and keeps its running statistics.
        literal: The paper's method as written, without the changes for small layers and BatchNorm.
        seed: For growth, and for units that are drawn again.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        alpha: float | None = None,
        *,
        density: float | None = None,
        ramp_steps: int = 500,
        threshold_mode: str = "ramp",
        freeze_statistics: bool = True,
        literal: bool = False,
        seed: int = 0,
    ) -> None:
        if alpha is not None and density is not None:
            raise RequestError("give alpha or density, not both")
        if threshold_mode not in ("ramp", "learned"):
            raise RequestError(f"unknown threshold mode {threshold_mode!r}; choose from ramp, learned")
        if not isinstance(optimizer, Optimizer):
            raise RequestError(f"the optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        alpha = 0.0 if density is not None else _PAPER_ALPHA if alpha is None else alpha
        check_number("alpha", alpha, 0)
        check_number("ramp_steps", ramp_steps, 1)
        if density is not None:
            check_number("density", density, 1e-6, 1)
        self.model, self.optimizer, self.core = model, optimizer, core_of(model)
        if not self._groups():
            raise RequestError(
                "the optimizer holds none of this model's parameters; make it from model.parameters()"
            )
        if any(parameter.is_complex() for parameter in self.core.parameters()):
            raise RequestError("complex parameters have no magnitude order to prune by")
        self.alpha, self.density, self.ramp_steps, self.threshold_mode = (
            alpha,
            density,
            ramp_steps,
            threshold_mode,
        )
        self.freezes_statistics, self.literal, self.seed = freeze_statistics, literal, seed
        # Finished tasks, steps in this one, and the step at which the model last grew.
        self.tasks = self.steps = self.grown_at = 0
        self.states = {name: self.new_state(name, p) for name, p in self.core.named_parameters()}
        self._frozen = FrozenEntries(self.core, {})
        self._refresh()
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    @property
    def preserved(self) -> dict[str, torch.Tensor]:
        """For each parameter, the entries that no longer change."""
        return {name: state.preserved.clone() for name, state in self.states.items()}

    @property
    def thresholds(self) -> dict[str, torch.Tensor]:
        """For each pruned weight, one threshold an output unit."""
        return {name: pruner.threshold.clone() for name, pruner in self.pruners.items()}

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
        thresholds = torch.cat([pruner.threshold for pruner in self.pruners.values()])
        return self._penalty_factor * thresholds.neg_().exp_().sum().mul_(self.alpha)

    def preserve(self, density: float = 1.0, *, skip: str | Sequence[str] = ()) -> None:
        """Keep what a pretrained model knows: every weight, or the largest `density` of each layer's.

        `skip` has glob patterns of layers that stay free, such as a new head.
        """
        check_number("density", density, 0, 1)
        layers = {name: name.rpartition(".")[0] for name in self.states}
        skipped = matching([skip] if isinstance(skip, str) else skip, layers.values())
        for name, state in self.states.items():
            if layers[name] not in skipped:
                kept = pretrained = ~state.mask(state.untrained)
                if name in self.pruners and density < 1:
                    weight = state.parameter.detach()
                    kept = largest(weight.abs() * pretrained, round(density * int(pretrained.sum())))
                    weight.masked_fill_(pretrained & ~kept & ~state.preserved, 0)
                self._preserve(name, kept)
        self._refresh()

    def end_task(self, batches: Iterable[Any] | None = None) -> None:
        """Preserve what this task trained and kept, and start the thresholds again.

        `batches` are some of the task's, as it was trained on them. With BatchNorm, pass a thousand or so
        inputs: its statistics are then estimated again, for the pruned weights. A failure changes nothing.
        """
        state = self.state()
        values = {name: tensor.detach().clone() for name, tensor in named_tensors(self.core).items()}
        try:
            with refusing(RequestError, "end_task failed on these batches, and the task goes on"):
                self._end_task(() if batches is None else self._read(batches))
        except BaseException:
            for name, tensor in named_tensors(self.core).items():
                tensor.detach().copy_(values[name])
            self.load_state(*state)
            raise

    def _read(self, batches: Iterable[Any]) -> Iterator[Batch]:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield read_batch(batch, self.core.forward)
        if is_empty:
            raise RequestError("end_task got no batch; a generator is empty once it has been trained on")

    def _end_task(self, batches: Iterable[Batch]) -> None:
        if self.density is not None and self.steps:
            # A task that ends early keeps the weights that it still has: a sudden cut would ruin it.
            with torch.no_grad(), self._frozen.guarding():
                self._aim()
                for batch in self._batches():
                    batch.apply()
            if self.steps < self.ramp_steps:
                warnings.warn(
                    f"the task took {self.steps} steps and ramp_steps is {self.ramp_steps}, so it keeps more "
                    f"than its density: {self.keep_ratio():.0%} of the weights are in use; lower ramp_steps",
                    stacklevel=3,
                )
        if self.steps and not (self.literal or self.has_frozen_statistics):
            estimate_statistics(self.core, batches)
            if self.freezes_statistics:
                reset_zero_variances(self.core)
        # A model that comes trained and ends its first task at once is kept as it is.
        is_pretrained = not (self.tasks or self.steps or self.protected())
        for name, state in self.states.items():
            state.stepped |= is_pretrained
            self._preserve(name, state.trained())
            state.stepped = False
        self.tasks, self.steps, self.grown_at = self.tasks + 1, 0, 0
        self._refresh()

    def expand(self, example_inputs: Any, channels: int | None = None, **options: Any) -> Report:
        """Grow the model, optimizer, masks and thresholds in place, between tasks or within one.

        Takes the options of `growkit.expand` that say what grows and how. A group whose growth would
        rewrite a preserved value is held. Returns the report.
        """
        self.grow(growth := self.plan(Examples.of(example_inputs), channels, **options))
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
        keep_statistics(plain, False)
        plain.zero_grad()
        return plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Weights, growth, masks and thresholds in one file, which `growkit.load` reads as a model too."""
        from growkit.sources.saving import write_checkpoint

        write_checkpoint(self.core, path, *self.state())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a saved state. The model must be at its original size; optimizer state is dropped."""
        storage.load(self, path)

    def close(self) -> None:
        """Remove every hook. The model and the optimizer are then plain again, and nothing is frozen."""
        for hook in self._hooks:
            hook.remove()
        self._frozen.close()
        keep_statistics(self.core, False)

    # What follows connects the parts; the variants override some of it.

    def new_state(self, name: str, parameter: nn.Parameter) -> ParameterState:
        """Make the state of a parameter that no task has used."""
        if (axis := unit_axis(self.core, name, parameter)) is None:
            return dense_state(self.core, name, parameter)
        return Pruner(parameter, axis, self.threshold_mode == "learned")

    def _refresh(self) -> None:
        """Make what a step works with from the states, after any change to them."""
        self.pruners = {name: state for name, state in self.states.items() if isinstance(state, Pruner)}
        masks = {name: state.preserved for name, state in self.states.items() if state.preserved_count}
        self._frozen.close()
        self._frozen = FrozenEntries(self.core, masks, batched=True)
        norms = tracking_norms(self.core) if self.freezes_statistics and (self.tasks or masks) else []
        self.has_frozen_statistics = bool(norms)
        keep_statistics(self.core, self.has_frozen_statistics)
        self._batched: dict[str, int] = {}
        self._thresholds: list[Thresholds] = []
        # It gets a gradient if the penalty is part of the loss.
        self._penalty_factor = next(self.core.parameters()).new_ones((), dtype=torch.float32).requires_grad_()

    def _groups(self) -> dict[str, int]:
        """For each parameter that the optimizer has, the number of its group."""
        groups = {id(p): n for n, group in enumerate(self.optimizer.param_groups) for p in group["params"]}
        return {name: groups[id(p)] for name, p in self.core.named_parameters() if id(p) in groups}

    def _batches(self) -> list[Thresholds]:
        """The thresholds of the weights that this task trains."""
        groups = {
            name: n
            for name, n in self._groups().items()
            if name in self.pruners and self.states[name].stepped
        }
        if groups != self._batched:
            alike, entries = defaultdict(list), 0
            for name, group in groups.items():
                entries += (weight := self.pruners[name].parameter).numel()
                alike[group, weight.device, weight.dtype, entries // _BATCH_ENTRIES].append(
                    self.pruners[name]
                )
            self._batched, self._thresholds = groups, [Thresholds(own, key[0]) for key, own in alike.items()]
        return self._thresholds

    def _preserve(self, name: str, entries: torch.Tensor) -> None:
        self.states[name].preserve(entries)

    def protected(self) -> list[str]:
        """The tensors whose old values a growth may not rewrite."""
        return [name for name, state in self.states.items() if state.preserved_count]

    def plan(self, example: Examples, channels: int | None, **options: Any) -> Growth:
        """Prepare a growth, which changes nothing yet."""
        if unknown := options.keys() & {"labels", "batches", "loss", "blocks", "where"}:
            raise RequestError(f"expand has no option {', '.join(sorted(unknown))}")
        steps = steps_from(channels=channels, **{"seed": self.seed, **options})
        return prepare(self.core, steps, example, inplace=True, protect=self.protected())

    def grow(self, growth: Growth) -> None:
        """Put a planned growth into effect."""
        for module in self.model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                # New rows are calibrated on the example, and each rank has its own.
                for tensor in growth.proofs[0].tensors.values():
                    torch.distributed.broadcast(tensor, group=module.process_group, group_src=0)
        commit(self.model, growth, self.optimizer)
        self._follow(growth.changes[0])
        self.grown_at = self.steps
        self._refresh()

    def _follow(self, change: Change) -> None:
        """Take what is kept beside the model through a change of it."""
        old, self.states = self.states, {}
        for name, parameter in self.core.named_parameters():
            is_same = name in old and name not in change.tensors
            state = self.states[name] = old[name] if is_same else self.new_state(name, parameter)
            state.parameter = parameter
            if name in change.tensors:
                state.inherit(old[name], change.tensors[name])
            elif not is_same:
                state.untrained = state.mask(True)

    def _budget(self, pruner: Pruner) -> int:
        """The weights that a task keeps in a layer, or with `alpha` those that a task has kept so far."""
        if self.density is None:
            return pruner.preserved_count // max(self.tasks, 1)
        return pruner.budget(self.density, has_floor=not self.literal)

    def shortages(self) -> dict[str, Shortage]:
        """The layers without twice the free weights that the next task is expected to keep."""
        return {
            name: Shortage((pruner.axis, 1 - pruner.axis), missing / pruner.parameter.numel())
            for name, pruner in self.pruners.items()
            if (missing := 2 * self._budget(pruner) - pruner.free_count) > 0
        }

    @property
    def _learns_thresholds(self) -> bool:
        return self.threshold_mode == "learned" and self.density is None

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

    @torch.no_grad()
    def _read_gradients(self) -> None:
        for state in self.states.values():
            state.note_gradient()
        if self.has_frozen_statistics and not self.literal:
            bound_gradients(self.optimizer)
        for batch in self._batches() if self._learns_thresholds else ():
            # A GradScaler leaves unscaling, and skipping a step that overflowed, to a fused optimizer.
            batch.read_gradient(getattr(self.optimizer, "grad_scale", None))

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Move the thresholds and prune. It looks at no tensor's value, so that a CUDA graph can hold it."""
        alpha, self._penalty_factor.grad = self.alpha * (self._penalty_factor.grad is not None), None
        for batch in self._batches():
            if self.density is None:
                batch.update(
                    alpha, optimizer.param_groups[batch.group], getattr(optimizer, "found_inf", None)
                )
            batch.apply(resets=self._learns_thresholds)
        self._frozen.put_back()
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self.count_step()

    @torch.no_grad()
    def count_step(self) -> None:
        """Do the part of a step that depends on its number. Call it after each replay of a captured step."""
        self.steps += 1
        if self.steps == 1 and self._frozen.slots and self.pruners:
            self._begin_later_task()
        for state in self.states.values():
            if state.parameter.grad is not None:
                state.untrained = None
        if self.density is not None and self.steps % min(_PRUNE_EVERY, math.ceil(self.ramp_steps / 10)) == 0:
            self._aim()

    def _aim(self) -> None:
        progress, young_progress = (
            steps / self.ramp_steps for steps in (self.steps, self.steps - self.grown_at)
        )
        for batch in self._batches():
            batch.aim([self._budget(pruner) for pruner in batch.pruners], progress, young_progress)

    def _begin_later_task(self) -> None:
        # The head's empty rows are classes still to come, and get gradient when they do.
        for name, pruner in list(self.pruners.items())[:-1]:
            if pruner.stepped:
                pruner.redraw_dead_units(seeded(self.seed, name, self.tasks))
        if max(self.free().values()) < 0.005:
            warnings.warn(
                "almost no weight is free for this task; raise alpha, set a density, or expand", stacklevel=2
            )

    def state(self) -> tuple[State, dict[str, Any]]:
        """What a checkpoint holds beside the model: tensors, and notes for its metadata."""
        extras = {
            f"sparse/{name}/{k}": v for name, own in self.states.items() for k, v in own.state().items()
        }
        notes = {
            "version": storage.VERSION,
            "kind": type(self).__name__,
            "literal": self.literal,
            "counts": [self.tasks, self.steps, self.grown_at],
            "shapes": {name: list(state.parameter.shape) for name, state in self.states.items()},
        }
        return extras, {"sparse": notes}

    def check_state(self, extras: State, notes: dict[str, Any]) -> None:
        """Raise if what a variant has added to the state is damaged."""

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        """Take up a `state()`, over a model that has its growth and weights already."""
        # Version 1 has no such note, and follows the paper to the letter.
        self.literal = bool(notes["sparse"].get("literal", True))
        self.tasks, self.steps, self.grown_at = map(int, notes["sparse"]["counts"])
        self.states = {name: self.new_state(name, p) for name, p in self.core.named_parameters()}
        for name, state in self.states.items():
            state.load(section(extras, f"sparse/{name}", state.parameter.device))
        self._refresh()
