"""SparseGrow that gates by subspace: a layer may change only where earlier tasks' inputs did not go."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.plan.resizing import Fill, TensorGrowth
from growkit.sparse.gate import Gate, State, along
from growkit.sparse.growth import Shortage
from growkit.sparse.sparsegrow import SparseGrow, check_number
from growkit.steps import Growth
from growkit.steps.widen import Widen
from growkit.trace.example import Example, Examples
from growkit.trace.restore import restoring

_CONVOLUTIONS = {nn.Conv1d: torch.conv1d, nn.Conv2d: torch.conv2d, nn.Conv3d: torch.conv3d}


class Projector(Gate):
    """Each step ΔW becomes ΔW·(I + C/λ)⁻¹, where C sums the second moments of earlier tasks' inputs.

    It is the step that is projected and not the gradient, so momentum, decay and Adam can't undo it.
    """

    def __init__(self, parameter: nn.Parameter, groups: int, softness: float) -> None:
        super().__init__(parameter)
        self.groups, self.softness = groups, softness
        self.moments: torch.Tensor | None = None
        self.projection: torch.Tensor | None = None
        self._anchor = torch.empty_like(parameter)

    def set_moments(self, moments: torch.Tensor | None) -> None:
        self.moments = self.projection = moments
        if moments is not None:
            eye = torch.eye(moments.shape[-1], device=moments.device, dtype=moments.dtype)
            self.projection = torch.linalg.inv(eye + moments / self.softness).contiguous()

    def free_share(self) -> float:
        return 1.0 if self.projection is None else float(self.projection.diagonal(0, 1, 2).mean())

    def project(self, change: torch.Tensor) -> torch.Tensor:
        if self.projection is None:
            return change
        rows = change.reshape(self.groups, -1, self.projection.shape[-1]).to(self.projection.dtype)
        with torch.autocast(change.device.type, enabled=False):
            return (rows @ self.projection).view(change.shape).to(change.dtype)

    def anchor(self) -> None:
        if self.projection is not None:
            self._anchor.copy_(self.parameter.detach())

    def restore(self) -> None:
        if self.projection is not None:
            weight = self.parameter.detach()
            torch.add(self._anchor, self.project(weight.sub_(self._anchor)), out=weight)
        super().restore()

    def trained(self) -> torch.Tensor:
        return self.no_entries()

    def inherit(self, old: Gate, growth: TensorGrowth) -> None:
        super().inherit(old, growth)
        assert isinstance(old, Projector)
        moments = old.moments
        if moments is None:
            return
        # Each side of the matrix runs over (input channel, position in the kernel).
        for _ in range(2):
            columns = moments.reshape(-1, *old.parameter.shape[1:])
            moments = carry_tensor(columns, along(growth, 1)).view(old.groups, moments.shape[1], -1).mT
        self.set_moments(nn.functional.pad(moments, (0, 0, 0, 0, 0, self.groups - old.groups)).contiguous())

    def state(self) -> State:
        return super().state() if self.moments is None else {**super().state(), "moments": self.moments}

    def load(self, state: State) -> None:
        super().load(state)
        size, moments = self.parameter[0].numel(), state.get("moments")
        self.set_moments(
            None if moments is None else moments.view(-1, size, size).to(self.parameter.device, copy=True)
        )


def _patches(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """What each group of the layer's rows is multiplied with, as (groups, samples, fan-in)."""
    size = layer.weight[0].numel()
    if isinstance(layer, nn.Linear):
        return x.reshape(1, -1, size)
    convolve = next(function for kind, function in _CONVOLUTIONS.items() if isinstance(layer, kind))
    identity = torch.eye(size).to(x).repeat(layer.groups, 1).view(-1, *layer.weight.shape[1:])
    patches = convolve(x, identity, None, layer.stride, layer.padding, layer.dilation, layer.groups)
    return patches.movedim(1, -1).reshape(-1, layer.groups, size).transpose(0, 1)


class ProjectedSparseGrow(SparseGrow):
    """One dense network for all tasks, and one pass through it for a prediction.

    Linear and convolutional weights are gated by subspace and are not pruned; every other parameter is
    preserved entry by entry.

    Args:
        softness: λ. A direction is half closed once earlier tasks' energy in it is λ times that of the
            average input. Lower forgets less, and learns later tasks more slowly.
        min_free: `auto_expand` widens what a layer reads once less than this share of its inputs is open.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        softness: float = 1.0,
        min_free: float = 0.25,
        seed: int = 0,
    ) -> None:
        check_number("softness", softness, 1e-6)
        check_number("min_free", min_free, 0, 0.95)
        self.softness, self.min_free = softness, min_free
        super().__init__(model, optimizer, 0.0, seed=seed)

    def make_gate(self, name: str, parameter: nn.Parameter) -> Gate:
        path, _, leaf = name.rpartition(".")
        layer = self.core.get_submodule(path)
        if leaf == "weight" and isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
            return Projector(parameter, getattr(layer, "groups", 1), self.softness)
        return Gate(parameter)

    @property
    def projectors(self) -> dict[str, Projector]:
        return {name: gate for name, gate in self.gates.items() if isinstance(gate, Projector)}

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        for projector in self.projectors.values():
            projector.anchor()
        return super()._before_step(optimizer, args, kwargs)

    def free(self) -> dict[str, float]:
        return {name: projector.free_share() for name, projector in self.projectors.items()}

    def end_task(self, batches: Iterable[Any] | None = None) -> None:
        """`batches` gives inputs, or (inputs, labels), of the task that ends. A few thousand are enough."""
        sums: State = {}

        def record(name: str, layer: nn.Module, args: Any) -> None:
            patches = _patches(layer, args[0].to(torch.promote_types(args[0].dtype, torch.float32)))
            sums[name] = patches.mT @ patches + sums.get(name, 0)

        device = next(self.core.parameters()).device
        with restoring(self.core), ExitStack() as hooks:
            for name in self.projectors:
                layer = self.core.get_submodule(name.rpartition(".")[0])
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
            for batch in batches or ():
                inputs = batch[0] if isinstance(batch, tuple | list) else batch
                Example.of(inputs).map(lambda tensor: tensor.to(device)).call(self.core)
        if not sums:
            raise RequestError("the subspaces come from data: pass end_task some batches of the task")
        for name, projector in self.projectors.items():
            if name in sums:
                moments = sums[name] / sums[name].diagonal(0, 1, 2).mean().clamp(min=1e-30)
                projector.set_moments(moments if projector.moments is None else moments + projector.moments)
            elif projector.stepped:
                # Its layer is never called, as in MultiheadAttention, so only its entries can be gated.
                projector.freeze(Gate.trained(projector) | projector.preserved)
        super().end_task()

    def protected(self) -> list[str]:
        return list(self.gates) if self.tasks else super().protected()

    def plan(self, example: Examples, channels: int | None, **options: Any) -> Growth:
        if options.get("strategy", "widen") != "widen":
            raise RequestError("a projected model grows by widening only: a new layer would have no subspace")
        return super().plan(example, channels, **options)

    def grow(self, example: Examples, growth: Growth) -> None:
        """New units are made silent on earlier tasks, which then lose nothing as their outputs learn."""
        super().grow(example, growth)
        assert isinstance(growth.step, Widen)
        for name, projector in self.projectors.items():
            for axis in along(growth.step.tensors.get(name, TensorGrowth()), 0).axes:
                rows, weight = axis.new_positions(Fill.RANDOM), projector.parameter.detach()
                weight[rows] = projector.project(weight)[rows]

    def shortages(self) -> dict[str, Shortage]:
        """New inputs are wholly open; enough of them take the layer a little above `min_free`."""
        wanted = self.min_free + (1 - self.min_free) / 5
        short = {name: free for name, free in self.free().items() if free < self.min_free}
        return {name: Shortage((1,), (wanted - free) / (1 - wanted)) for name, free in short.items()}
