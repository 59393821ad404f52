"""SparseGrow that gates by subspace: a layer may change only where earlier tasks' inputs did not go."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.pipeline.growth import Growth
from growkit.plan.change import Change
from growkit.plan.resizing import Fill, TensorGrowth
from growkit.sparse import ridge
from growkit.sparse.batches import Batch
from growkit.sparse.growth import Shortage
from growkit.sparse.sparsegrow import SparseGrow, check_number
from growkit.sparse.state import ParameterState, State, along, dense_state
from growkit.sparse.statistics import estimate_statistics, tracking_norms
from growkit.torch_private import foreach
from growkit.trace.example import Examples
from growkit.trace.restore import restoring

_CONVOLUTIONS = {nn.Conv1d: torch.conv1d, nn.Conv2d: torch.conv2d, nn.Conv3d: torch.conv3d}
# A share of a narrow layer's inputs may be next to nothing; it wants this many open directions.
_LEAST_DIRECTIONS = 3


class Projector(ParameterState):
    """A weight whose steps ΔW become ΔW·(I + C/λ)⁻¹, where C sums the second moments of earlier inputs.

    It is the step that is projected and not the gradient, so momentum, decay and Adam can't undo it.
    """

    def __init__(self, parameter: nn.Parameter, groups: int, softness: float) -> None:
        super().__init__(parameter)
        self.groups, self.softness = groups, softness
        self.moments: torch.Tensor | None = None
        self.projection: Any = None
        # The weight before a step, and the step: in the weight's shape, and as the rows of each group.
        room = parameter.new_empty(
            2, *parameter.shape, dtype=torch.promote_types(parameter.dtype, torch.float32)
        )
        self.before, self.step = room
        self.before_rows, self.step_rows = room.view(2, groups, -1, parameter[0].numel())
        # For the head: what ridge regression needs of all tasks so far.
        self.sums: State = {}

    def set_moments(self, moments: torch.Tensor | None) -> None:
        self.moments = moments
        if moments is not None:
            eye = torch.eye(moments.shape[-1], device=moments.device, dtype=moments.dtype)
            self.projection = torch.linalg.inv(eye + moments / self.softness).to(self.step).contiguous()

    def free_share(self) -> float:
        return 1.0 if self.projection is None else float(self.projection.diagonal(0, 1, 2).mean())

    def trained(self) -> torch.Tensor:
        return self.mask(False)

    def inherit(self, old: Any, growth: TensorGrowth) -> None:
        super().inherit(old, growth)
        moments, self.sums = old.moments, old.sums and ridge.carried(old.sums, growth)
        if moments is None:
            return
        # Each side of the matrix runs over (input channel, position in the kernel).
        for _ in range(2):
            columns = moments.reshape(-1, *old.parameter.shape[1:])
            moments = carry_tensor(columns, along(growth, 1)).view(old.groups, moments.shape[1], -1).mT
        self.set_moments(nn.functional.pad(moments, (0, 0, 0, 0, 0, self.groups - old.groups)).contiguous())

    def state(self) -> State:
        state = super().state() | {f"ridge_{key}": tensor for key, tensor in self.sums.items()}
        return state if self.moments is None else {**state, "moments": self.moments}

    def load(self, state: State) -> None:
        super().load(state)
        size, moments = self.parameter[0].numel(), state.get("moments")
        shapes = {"gram": (size, size), "targets": (-1, size), "mean": (1, size), "has_new_classes": ()}
        if "ridge_gram" in state:
            self.sums = {k: state[f"ridge_{k}"].view(shape) for k, shape in shapes.items()}
        self.set_moments(None if moments is None else moments.view(-1, size, size))


def _patches(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """What each group of the layer's rows is multiplied with, as (groups, samples, fan-in)."""
    size = layer.weight[0].numel()
    if isinstance(layer, nn.Linear):
        return x.reshape(1, -1, size)
    convolve = next(function for kind, function in _CONVOLUTIONS.items() if isinstance(layer, kind))
    identity = torch.eye(size).to(x).repeat(layer.groups, 1).view(-1, *layer.weight.shape[1:])
    patches = convolve(x, identity, None, layer.stride, layer.padding, layer.dilation, layer.groups)
    return patches.movedim(1, -1).reshape(-1, layer.groups, size).transpose(0, 1)


def _writes_logits(written: torch.Tensor, output: Any) -> bool:
    """Whether a layer's result decides the model's answer, as it does through a softmax too."""
    logits = getattr(output, "logits", output)
    is_alike = isinstance(logits, torch.Tensor) and logits.shape == written.shape and logits.ndim == 2
    return is_alike and torch.equal(logits.argmax(1), written.argmax(1))


class ProjectedSparseGrow(SparseGrow):
    """One dense network for all tasks, and one pass through it for a prediction.

    Linear and convolutional weights are gated by subspace and are not pruned; every other parameter is
    preserved entry by entry.

    Args:
        softness: λ. A direction is half closed once earlier tasks' energy in it is λ times that of the
            average input. Lower forgets less, and learns later tasks more slowly.
        min_free: `auto_expand` widens what a layer reads once less than this share of its inputs is open.
        literal: Projection alone: no new statistics for BatchNorm, and no solved head for new classes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        softness: float = 1.0,
        min_free: float = 0.25,
        literal: bool = False,
        seed: int = 0,
    ) -> None:
        check_number("softness", softness, 1e-6)
        check_number("min_free", min_free, 0, 0.95)
        self.softness, self.min_free = softness, min_free
        super().__init__(model, optimizer, 0.0, literal=literal, seed=seed)

    def new_state(self, name: str, parameter: nn.Parameter) -> ParameterState:
        path, _, leaf = name.rpartition(".")
        layer = self.core.get_submodule(path)
        if leaf == "weight" and isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
            return Projector(parameter, getattr(layer, "groups", 1), self.softness)
        return dense_state(self.core, name, parameter)

    @property
    def projectors(self) -> dict[str, Projector]:
        return {name: state for name, state in self.states.items() if isinstance(state, Projector)}

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._projected = [p for p in self.projectors.values() if p.projection is not None]
        with torch.no_grad():
            foreach("copy_", [p.before for p in self._projected], [p.parameter for p in self._projected])
        return super()._before_step(optimizer, args, kwargs)

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        weights, befores, steps = (
            [getattr(p, key) for p in self._projected] for key in ("parameter", "before", "step")
        )
        foreach("copy_", steps, weights)
        foreach("sub_", steps, befores)
        for projector in self._projected:
            projector.before_rows.baddbmm_(projector.step_rows, projector.projection)
        foreach("copy_", weights, befores)
        super()._after_step(optimizer, args, kwargs)

    def free(self) -> dict[str, float]:
        return {name: projector.free_share() for name, projector in self.projectors.items()}

    def _end_task(self, batches: Iterable[Batch]) -> None:
        """Add the task's inputs to the subspaces; a few thousand are enough.

        With labels, the head is solved for all tasks together from the first task that brings a new class.
        """
        batches = list(batches)
        sums: State = {}
        # What the last layer read and wrote in this batch, and its features and labels in all of them.
        last: list[Any] = []
        labelled: list[tuple[torch.Tensor, torch.Tensor]] = []
        # The subspaces must be those under the statistics that are kept.
        if self.steps and not (self.literal or self.has_frozen_statistics):
            estimate_statistics(self.core, batches)

        def record(name: str, layer: nn.Module, args: Any, output: Any) -> None:
            last[:] = name, args[0], output
            patches = _patches(layer, args[0].to(torch.promote_types(args[0].dtype, torch.float32)))
            sums[name] = patches.mT @ patches + sums.get(name, 0)

        device = next(self.core.parameters()).device
        with restoring(self.core), ExitStack() as hooks:
            for name in self.projectors:
                layer = self.core.get_submodule(name.rpartition(".")[0])
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
            for inputs, classes in (batch.to(device) for batch in batches):
                output = inputs.call(self.core)
                if classes is not None and last and last[1].ndim == 2 and _writes_logits(last[2], output):
                    labelled.append((last[1], classes))
        if not sums:
            raise RequestError("the subspaces come from data: pass end_task some batches of the task")
        for name, projector in self.projectors.items():
            if name in sums:
                moments = sums[name] / sums[name].diagonal(0, 1, 2).mean().clamp(min=1e-30)
                projector.set_moments(moments if projector.moments is None else moments + projector.moments)
            elif projector.stepped:
                # Its layer is never called, as in MultiheadAttention, so only its entries can be gated.
                projector.preserve(ParameterState.trained(projector))
        if last and not self.literal:
            self._solve_head(last[0], labelled, batches)
        super()._end_task(())

    def _solve_head(
        self, name: str, labelled: list[tuple[torch.Tensor, torch.Tensor]], batches: list[Batch]
    ) -> None:
        head, is_labelled = self.projectors[name], len(labelled) == len(batches)
        if head.sums and not is_labelled:
            raise RequestError("the head is solved for all tasks, so these batches need class numbers too")
        # Sums that lack a task, or what a pretrained head knows, would give a head that has forgotten it.
        obstacles = {
            "the last linear layer does not write the logits": not is_labelled,
            "it is preserved": head.preserved_count,
            "an earlier task had no labels": self.tasks and not head.sums,
        }
        if obstacle := next((text for text, applies in obstacles.items() if applies), None):
            if all(batch.classes is not None for batch in batches) and not head.preserved_count:
                warnings.warn(f"the head stays as it was trained, since {obstacle}", stacklevel=4)
            return
        features, labels = map(torch.cat, zip(*labelled, strict=True))
        if len(head.parameter) == 1:
            return  # One output stands for two classes, and no task can bring another.
        if not 0 <= int(labels.min()) <= int(labels.max()) < len(head.parameter):
            raise RequestError(f"the class numbers must be below the model's {len(head.parameter)} outputs")
        with torch.autocast(features.device.type, enabled=False):
            head.sums = ridge.with_task(head.sums, features, labels, len(head.parameter))
        if head.sums["has_new_classes"] and head.stepped:
            bias = getattr(self.core.get_submodule(name.rpartition(".")[0]), "bias", None)
            head.parameter.detach().copy_(ridge.solve(head.sums, bias))

    def protected(self) -> list[str]:
        return list(self.states) if self.tasks else super().protected()

    def plan(self, example: Examples, channels: int | None, **options: Any) -> Growth:
        if options.get("strategy", "widen") != "widen":
            raise RequestError("a projected model grows by widening only: a new layer would have no subspace")
        return super().plan(example, channels, **options)

    def _follow(self, change: Change) -> None:
        """New units are made to output nothing on earlier tasks, which then lose nothing as they learn."""
        super()._follow(change)
        for name, projector in self.projectors.items():
            for axis in along(change.tensors.get(name, TensorGrowth()), 0).axes:
                if projector.projection is not None:
                    rows, weight = axis.new_positions(Fill.RANDOM), projector.parameter.detach()
                    projector.step.copy_(weight)
                    weight[rows] = (
                        (projector.step_rows @ projector.projection).view(weight.shape)[rows].to(weight)
                    )
        # A norm's shift would undo that.
        shifts = {id(norm.bias) for norm in tracking_norms(self.core) if self.tasks and not self.literal}
        for state in self.states.values():
            if id(state.parameter) in shifts:
                state.preserve(True)

    def shortages(self) -> dict[str, Shortage]:
        """New inputs are wholly open; enough of them take the layer a little above `min_free`."""
        found = {}
        for name, projector in self.projectors.items():
            narrow = 0 if self.literal else min(_LEAST_DIRECTIONS / projector.parameter[0].numel(), 0.5)
            if (free := projector.free_share()) < (least := max(self.min_free, narrow * bool(self.min_free))):
                wanted = least + (1 - least) / 5
                found[name] = Shortage((1,), (wanted - free) / (1 - wanted))
        return found
