"""The state of one weight under sparse training: its thresholds, and its budget of entries."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from growkit.apply.tensors import carry_tensor
from growkit.plan.resizing import TensorGrowth
from growkit.sparse.state import ParameterState, State, along, pack

_TABLES_AND_NORMS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# The floor under a density: this many weights a unit, times a kernel's side, up to this share of the layer.
_LEAST_PER_UNIT, _LEAST_SHARE = 6, 0.2


def unit_axis(model: nn.Module, name: str, parameter: torch.Tensor) -> int | None:
    """The axis of a weight's output units; None for biases, norms, tables and the like, which stay dense."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if parameter.ndim < 2 or isinstance(module, _TABLES_AND_NORMS):
        return None
    if "weight" not in leaf and 1 in parameter.shape[:2]:
        return None
    # Transposed convolutions and GPT-2's linear layers store (inputs, outputs).
    return int(getattr(module, "transposed", False) is True or type(module).__name__ == "Conv1D")


def ascending(values: torch.Tensor) -> torch.Tensor:
    """Sort a vector. On a CPU numpy does it several times faster."""
    is_numpy = values.is_cpu and values.dtype != torch.bfloat16
    return torch.from_numpy(np.sort(values.numpy())) if is_numpy else values.sort().values


def largest(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """A mask of at most `count` entries: the largest, and none that is zero."""
    rank = magnitudes.numel() - count
    return magnitudes > (ascending(magnitudes.flatten())[rank - 1] if rank > 0 else 0)


class Pruner(ParameterState):
    """A weight with a threshold for each output unit. `Thresholds` moves and applies them.

    The parameter always holds the masked weight, so the model needs no hook and no other forward pass.
    With `remembers` (learned thresholds) the masked entries live on in `shadow`, where they collect the
    gradient that is passed straight through; without it (ramp) they start again from zero at each step.
    """

    def __init__(self, parameter: nn.Parameter, axis: int, remembers: bool) -> None:
        super().__init__(parameter)
        self.axis, self.units = axis, parameter.shape[axis]
        # A density is a share of this, so that growth adds tasks and not weights to each task.
        self.first_size = parameter.numel()
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.threshold, self.velocity, self.young_threshold = parameter.new_zeros(3, self.units, dtype=dtype)
        self.shadow = torch.zeros_like(parameter) if remembers else None
        # Entries added in mid-task have a threshold of their own, which ramps up from zero. Under the
        # other one, the zeros of exact growth would never get far enough to survive.
        self.young: torch.Tensor | None = None

    def budget(self, density: float, has_floor: bool) -> int:
        """The weights that a task may keep. Below the floor, a small layer would throttle the rest."""
        kernel_side = math.sqrt(math.prod(self.parameter.shape[2:]))
        floor = min(_LEAST_PER_UNIT * kernel_side * self.units, _LEAST_SHARE * self.first_size)
        return max(round(floor * has_floor), round(density * self.first_size), 1)

    def trained(self) -> torch.Tensor:
        return super().trained() & (self.parameter != 0)

    def preserve(self, entries: torch.Tensor | bool) -> None:
        """Add these entries to the preserved ones, and start the thresholds again."""
        super().preserve(entries)
        for tensor in self._floats().values():
            tensor.zero_()
        self.young = None

    def draw(self, entries: torch.Tensor, generator: torch.Generator) -> None:
        """Give these entries random values, of the size that a fresh layer has."""
        weight, fan_in = self.parameter.detach(), self.parameter.numel() // self.units
        noise = torch.empty(weight.shape).uniform_(-1, 1, generator=generator) * fan_in**-0.5
        weight.copy_(torch.where(entries, noise.to(weight, non_blocking=True), weight))

    def redraw_dead_units(self, generator: torch.Generator) -> None:
        """Draw the units that were pruned whole. They give no signal, so nothing could bring them back."""
        others = [axis for axis in range(self.parameter.ndim) if axis != self.axis]
        is_empty = ~self.parameter.any(others, keepdim=True)
        self.draw(is_empty & ~self.preserved & ~self.mask(self.untrained), generator)

    def _floats(self) -> State:
        tensors = {"threshold": self.threshold, "velocity": self.velocity}
        tensors |= {} if self.young is None else {"young_threshold": self.young_threshold}
        return tensors if self.shadow is None else {**tensors, "shadow": self.shadow}

    def inherit(self, old: Any, growth: TensorGrowth) -> None:
        super().inherit(old, growth)
        self.first_size = old.first_size
        for own, theirs in ((self.threshold, old.threshold), (self.velocity, old.velocity)):
            by_unit = theirs[:, None].movedim(0, self.axis)
            own.copy_(carry_tensor(by_unit, along(growth, self.axis)).flatten())
        self.shadow = None if old.shadow is None else carry_tensor(old.shadow, growth)
        self.young = carry_tensor(old.mask(old.young), growth, True) if old.stepped else None

    def state(self) -> State:
        state = super().state() | {
            k: t.clone() for k, t in self._floats().items() if k != "shadow" or t.any()
        }
        state["first_size"] = torch.tensor(self.first_size)
        return state if self.young is None else {**state, "young": pack(self.young)}

    def load(self, state: State) -> None:
        super().load(state)
        self.young, self.first_size = self._optional_mask(state, "young"), int(state["first_size"])
        for key, tensor in self._floats().items():
            if key != "shadow" or key in state:
                tensor.copy_(state[key].view(tensor.shape))
