"""What each tensor in an optimizer's state is, and so what its new entries should be."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from growkit.apply.step_limit import NEW_FOR, marks
from growkit.apply.tensors import carry_tensor
from growkit.integrations import optimizers
from growkit.plan.resizing import AxisGrowth, TensorGrowth
from growkit.trace.lazy import mapped

State = dict[str, Any]


class StateKind(Enum):
    # New entries are zero; the mean of the old ones; the new weights.
    MOMENTUM, SCALE, WEIGHTS = auto(), auto(), auto()


_KEYS = {
    StateKind.MOMENTUM: "exp_avg exp_avg_diff momentum momentum_buffer grad_avg last_grad neg_pre_grad "
    f"prev s {NEW_FOR}",
    StateKind.SCALE: "exp_avg_sq max_exp_avg_sq square_avg sum exp_inf step_size acc_delta variance "
    "grad_sum_sq exp_avg_var max_exp_avg_var row_var col_var exp_hessian_diag_sq",
    StateKind.WEIGHTS: "ax x0 p0 z lookahead_slow_buff slow_buffer slow_param slow_weights cached_params",
}
_KINDS = {key: kind for kind, keys in _KEYS.items() for key in keys.split()}


def has_tensors(value: Any, depth: int = 4) -> bool:
    """Apart from single numbers."""
    if isinstance(value, torch.Tensor):
        return value.numel() > 1
    items = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple | set)
        else ()
    )
    return depth > 0 and any(has_tensors(item, depth - 1) for item in items)


@torch.no_grad()
def kind_of(key: str, states: Mapping[torch.Tensor, State]) -> StateKind | None:
    """By its name, or else by its values for all parameters together. None for a mask or for codes."""
    pairs = [(p, v) for p, state in states.items() if isinstance(v := state.get(key), torch.Tensor)]
    if any(
        not (value.is_floating_point() or value.is_complex()) or value.itemsize == 1 for _, value in pairs
    ):
        return None
    if key in _KINDS:
        return _KINDS[key]
    pairs = [(p, value.to(p.device)) for p, value in pairs if value.shape == p.shape]
    if not pairs or any(value.is_complex() or value.is_sparse for _, value in pairs):
        return None
    if sum(float((v - p).norm()) for p, v in pairs) < 0.75 * sum(float(p.norm()) for p, _ in pairs):
        return StateKind.WEIGHTS
    if any((value < 0).any() for _, value in pairs) or not any(value.any() for _, value in pairs):
        return StateKind.MOMENTUM
    return None if all(((value == 0) | (value == 1)).all() for _, value in pairs) else StateKind.SCALE


def inherited(state: State) -> State:
    """For a copy of a parameter: its source's scales and step count, with no momentum.

    Adam would otherwise take full steps at once, on gradients that are still tiny. Empty for a state that
    has more in it than these.
    """
    kept = {key: value for key, value in state.items() if not key.startswith("growkit_")}
    if any(
        has_tensors(v) and _KINDS.get(key) not in (StateKind.MOMENTUM, StateKind.SCALE)
        for key, v in kept.items()
    ):
        return {}
    return {
        key: mapped(v, v.shape, torch.zeros_like if _KINDS.get(key) is StateKind.MOMENTUM else torch.clone)
        if torch.is_tensor(v)
        else deepcopy(v)
        for key, v in kept.items()
    }


@dataclass(frozen=True)
class Carrier:
    """Carries the state of one parameter."""

    optimizer: Any
    group: dict[str, Any]
    shape: tuple[int, ...]
    growth: TensorGrowth
    kind: Callable[[str], StateKind | None]

    def unknown(self, state: State) -> str | None:
        """The first key that can't be carried."""
        for key, value in state.items():
            if key in self._special(state) or not has_tensors(value):
                continue
            if not isinstance(value, torch.Tensor) or value.ndim != len(self.shape):
                return key
            # torch's Adafactor keeps rows and columns apart, with the other axis of size one.
            is_aligned = all(own in (1, size) for own, size in zip(value.shape, self.shape, strict=True))
            if not is_aligned or self.kind(key) is None:
                return key
        return None

    def _special(self, state: State) -> Sequence[str]:
        if optimizers.has_preconditioners(self.optimizer):
            return ["Q"] * (len(state.get("Q", ())) == len(self.shape))
        return [
            key
            for key in optimizers.factored_axes(self.optimizer, self.group, self.shape) or ()
            if key in state
        ]

    @torch.no_grad()
    def carry(self, state: State, as_weights: Callable[[str], torch.Tensor]) -> State:
        special, carried = self._special(state), dict(state)
        for key, value in state.items():
            if key not in special and isinstance(value, torch.Tensor) and value.ndim == len(self.shape):
                kind = self.kind(key)
                carried[key] = (
                    as_weights(key) if kind is StateKind.WEIGHTS else self._filled(key, value, kind)
                )
        shape = self.growth.new_shape(self.shape)
        if special == ["Q"]:
            axes, ranks = (
                {a.axis: a for a in self.growth.axes},
                optimizers.preconditioner_ranks(self.group, shape),
            )
            carried["Q"] = [_preconditioner(q, axes.get(i), ranks[i]) for i, q in enumerate(state["Q"])]
        elif (factors := optimizers.factored_axes(self.optimizer, self.group, shape)) or special:
            # Which axes are factored, if any, depends on their sizes.
            whole = carried.pop("exp_avg_sq") if not special else self._unfactored(carried)
            means = {k: whole.mean(a, optimizers.keeps_factored_axis(k)) for k, a in (factors or {}).items()}
            carried |= means or {"exp_avg_sq": whole}
        return carried | marks(self.optimizer, self.group, state, self.growth)

    def _filled(self, key: str, value: torch.Tensor, kind: StateKind | None) -> torch.Tensor:
        averaged = {"row_var": value.ndim - 1, "col_var": value.ndim - 2}.get(key)
        axes = [a for a in self.growth.axes if value.shape[a.axis] == a.old_size and a.axis != averaged]
        growth = TensorGrowth(tuple(axes))

        def filled(old: torch.Tensor) -> torch.Tensor:
            dense = old.to_dense()
            carried = carry_tensor(dense, growth, dense.mean() if kind is StateKind.SCALE else 0)
            return carried.to_sparse(old.sparse_dim()) if old.is_sparse else carried

        return mapped(value, growth.new_shape(tuple(value.shape)), filled)

    def _unfactored(self, state: State) -> torch.Tensor:
        """Takes the factors out of the state, and gives the grown second moment that they stand for."""
        axes = optimizers.factored_axes(self.optimizer, self.group, self.shape) or {}
        columns, rows = (
            state.pop(key).view([1 if index == axis else size for index, size in enumerate(self.shape)])
            for key, axis in axes.items()
        )
        mean = rows.mean(next(iter(axes.values())), True).clamp(min=torch.finfo(rows.dtype).tiny)
        return self._filled("", rows / mean * columns, StateKind.SCALE)


def _preconditioner(old: torch.Tensor, axis: AxisGrowth | None, rank: int) -> torch.Tensor:
    """New channels start uncorrelated, at the mean scale."""
    diagonal = old.diagonal() if old.ndim == 2 else old
    axes = [replace(axis, axis=index) for index in (0, 1)] if axis else []
    diagonal = carry_tensor(diagonal, TensorGrowth(tuple(axes[:1])), diagonal.abs().mean())
    if rank == 1:
        return diagonal
    new = carry_tensor(old if old.ndim == 2 else old.diag(), TensorGrowth(tuple(axes)))
    new.diagonal().copy_(diagonal)
    return new
