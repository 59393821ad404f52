"""What SparseGrow keeps for each parameter, and how that is grown and stored."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from growkit.apply.tensors import carry_tensor
from growkit.errors import CheckpointError
from growkit.plan.resizing import TensorGrowth

State = dict[str, torch.Tensor]


def section(extras: State, prefix: str, device: torch.device) -> State:
    """Copy the tensors whose keys start with `prefix/`, and name them by the rest of their keys."""
    chosen = {key.removeprefix(f"{prefix}/"): t for key, t in extras.items() if key.startswith(f"{prefix}/")}
    return {key: tensor.to(device, copy=True) for key, tensor in chosen.items()}


def along(growth: TensorGrowth, axis: int) -> TensorGrowth:
    """The growth of one axis alone."""
    return TensorGrowth(tuple(item for item in growth.axes if item.axis == axis))


def pack(mask: torch.Tensor) -> torch.Tensor:
    """Flatten a mask to one bit an entry."""
    return torch.from_numpy(np.packbits(mask.cpu().flatten().numpy()))


def unpack(packed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    if packed.dtype != torch.uint8 or packed.shape != ((count + 7) // 8,):
        raise CheckpointError(f"a stored mask of {packed.numel()} bytes does not fit the shape {list(shape)}")
    return torch.from_numpy(np.unpackbits(packed.cpu().numpy(), count=count)).bool().view(tuple(shape))


class ParameterState:
    """Which entries of a parameter earlier tasks have preserved, and which this task has trained."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self.preserved, self.preserved_count = self.mask(False), 0
        # The entries that growth added, and that no step has reached since.
        self.untrained: torch.Tensor | None = None
        # Whether the parameter has had a gradient in this task.
        self.stepped = False

    def mask(self, entries: torch.Tensor | bool | None) -> torch.Tensor:
        """A mask in the parameter's shape, layout and device. None stands for no entries."""
        empty = torch.empty_like(self.parameter, dtype=torch.bool)
        return empty.copy_(entries) if isinstance(entries, torch.Tensor) else empty.fill_(bool(entries))

    @property
    def free_count(self) -> int:
        return self.parameter.numel() - self.preserved_count

    def preserve(self, entries: torch.Tensor | bool) -> None:
        """Add these entries to the preserved ones."""
        self.preserved = self.preserved | self.mask(entries)
        self.preserved_count = int(self.preserved.sum())

    def note_gradient(self) -> None:
        """Record what the gradient of a step reaches."""
        self.stepped |= self.parameter.grad is not None

    def trained(self) -> torch.Tensor:
        """The entries whose values are worth keeping at the end of a task."""
        return ~self.mask(self.untrained) & self.stepped

    def inherit(self, old: Any, growth: TensorGrowth) -> None:
        """Take over from the state of this parameter as it was before `growth`."""
        self.preserve(carry_tensor(old.preserved, growth))
        self.untrained, self.stepped = carry_tensor(old.mask(old.untrained), growth, True), old.stepped

    def state(self) -> State:
        """The tensors that a file holds."""
        state = {"preserved": pack(self.preserved), "stepped": torch.tensor(self.stepped)}
        return state if self.untrained is None else {**state, "untrained": pack(self.untrained)}

    def load(self, state: State) -> None:
        """Fill a new object from a `state()`."""
        self.preserve(unpack(state["preserved"], self.parameter.shape))
        self.stepped, self.untrained = bool(state["stepped"]), self._optional_mask(state, "untrained")

    def _optional_mask(self, state: State, key: str) -> torch.Tensor | None:
        return self.mask(unpack(state[key], self.parameter.shape)) if key in state else None


class TableState(ParameterState):
    """An embedding table. Rows that no gradient of a task has reached stay free for later ones."""

    def __init__(self, parameter: nn.Parameter) -> None:
        super().__init__(parameter)
        # None if no step has been seen: a model that came trained keeps all its rows.
        self.used: torch.Tensor | None = None

    def note_gradient(self) -> None:
        if (gradient := self.parameter.grad) is None:
            return
        if self.used is None:
            self.used = self.mask(self.stepped)[:, :1].clone()
        if gradient.is_sparse:
            self.used[gradient.coalesce().indices()[0]] = True
        else:
            self.used.logical_or_(gradient.any(1, keepdim=True))
        self.stepped = True

    def trained(self) -> torch.Tensor:
        return super().trained() & (True if self.used is None else self.used)

    def preserve(self, entries: torch.Tensor | bool) -> None:
        super().preserve(entries)
        self.used = None

    def inherit(self, old: Any, growth: TensorGrowth) -> None:
        super().inherit(old, growth)
        self.used = None if old.used is None else carry_tensor(old.used, along(growth, 0))

    def state(self) -> State:
        return super().state() | ({} if self.used is None else {"used": pack(self.used)})

    def load(self, state: State) -> None:
        super().load(state)
        if "used" in state:
            self.used = unpack(state["used"], (len(self.parameter), 1)).to(self.parameter.device)


def dense_state(model: nn.Module, name: str, parameter: nn.Parameter) -> ParameterState:
    """Make the state of a parameter that is not pruned."""
    path, _, leaf = name.rpartition(".")
    is_table = leaf == "weight" and isinstance(model.get_submodule(path), nn.Embedding | nn.EmbeddingBag)
    return (TableState if is_table else ParameterState)(parameter)
