"""Freeze chosen entries of one parameter, whatever the optimizer does."""

import torch
from torch import nn

from growkit.apply.tensors import carry_tensor
from growkit.plan.resizing import TensorGrowth
from growkit.sparse import fused
from growkit.sparse.bits import bits, pack, unpack

State = dict[str, torch.Tensor]


def section(extras: State, prefix: str, device: torch.device) -> State:
    """Copies of the tensors whose keys start with `prefix/`, by the rest of their keys."""
    chosen = {key.removeprefix(f"{prefix}/"): t for key, t in extras.items() if key.startswith(f"{prefix}/")}
    return {key: tensor.to(device, copy=True) for key, tensor in chosen.items()}


def along(growth: TensorGrowth, axis: int) -> TensorGrowth:
    """The growth of one axis alone."""
    return TensorGrowth(tuple(item for item in growth.axes if item.axis == axis))


class Gate:
    """Zeroed gradients are not enough: decay and momentum move a weight anyway, so it is put back too."""

    def __init__(self, parameter: nn.Parameter, preserved: torch.Tensor | None = None) -> None:
        self.parameter = parameter
        # The entries that growth added, and that no step has reached since.
        self.untrained: torch.Tensor | None = None
        # Whether the parameter has had a gradient in this task.
        self.stepped = False
        self.freeze(self.no_entries() if preserved is None else preserved)
        self._hook = None
        if parameter.requires_grad:
            self._hook = parameter.register_post_accumulate_grad_hook(self._gate_gradient)

    def no_entries(self) -> torch.Tensor:
        return torch.zeros_like(self.parameter, dtype=torch.bool)

    def freeze(self, preserved: torch.Tensor) -> None:
        """Freeze these entries, and only these, at the values that they have now."""
        # In the parameter's own memory format, or each pass over both would stride.
        self.preserved = self.no_entries().copy_(preserved)
        self.preserved_count = int(self.preserved.sum())
        self._free_bits = self.preserved.to(bits(self.parameter).dtype) - 1
        self._frozen_bits = bits(self.parameter) & ~self._free_bits

    @property
    def free_count(self) -> int:
        return self.parameter.numel() - self.preserved_count

    def _gate_gradient(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if not self.preserved_count or gradient is None or gradient.is_sparse:
            return
        if not fused.run("gate", [gradient, self.preserved], []):
            bits(gradient).bitwise_and_(self._free_bits)

    def preserve(self, entries: torch.Tensor) -> None:
        self.freeze(self.preserved | entries)

    def restore(self) -> None:
        if not self.free_count:
            bits(self.parameter).copy_(self._frozen_bits)
        elif self.preserved_count:
            bits(self.parameter).bitwise_and_(self._free_bits).bitwise_or_(self._frozen_bits)

    def trained(self) -> torch.Tensor:
        """The entries whose values are worth keeping at the end of a task."""
        if not self.stepped:
            return self.no_entries()
        return ~(self.no_entries() if self.untrained is None else self.untrained)

    def inherit(self, old: "Gate", growth: TensorGrowth) -> None:
        """Take over from the gate of this parameter as it was before `growth`."""
        self.freeze(carry_tensor(old.preserved, growth))
        self.untrained = carry_tensor(
            old.no_entries() if old.untrained is None else old.untrained, growth, True
        )
        self.stepped = old.stepped

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def state(self) -> State:
        state = {"preserved": pack(self.preserved), "stepped": torch.tensor(self.stepped)}
        return state if self.untrained is None else {**state, "untrained": pack(self.untrained)}

    def load(self, state: State) -> None:
        self.freeze(unpack(state["preserved"], self.parameter.shape))
        self.stepped, self.untrained = bool(state["stepped"]), self._optional_mask(state, "untrained")

    def _optional_mask(self, state: State, key: str) -> torch.Tensor | None:
        return self.no_entries().copy_(unpack(state[key], self.parameter.shape)) if key in state else None
