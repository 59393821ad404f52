"""One weight under sparse training: its thresholds, their gradient, and the mask that they make."""

import math

import numpy as np
import torch
from torch import nn

from growkit.apply.tensors import carry_tensor
from growkit.plan.resizing import TensorGrowth
from growkit.sparse import fused
from growkit.sparse.bits import bits, pack
from growkit.sparse.gate import Gate, State, along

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


def surrogate_gradient(x: torch.Tensor) -> torch.Tensor:
    """The mask's surrogate derivative: 2 − 4|x| up to 0.4, then 0.4 up to 1. Overwrites x."""
    # Capping |x| at 0.4 gives the plateau; sending |x| > 1 to 0.5 gives the zero.
    x.abs_()
    beyond = torch.gt(x, 1, out=torch.empty_like(x))
    return x.clamp_(max=0.4).add_(beyond, alpha=0.1).mul_(-4).add_(2)


class Pruner(Gate):
    """The parameter always holds W⊙M, so the model needs no hook and no other forward pass.

    With `remembers` (learned thresholds) the masked entries live on in `shadow`, where they collect the
    gradient that is passed straight through; without it (ramp) they start again from zero at each step.
    """

    def __init__(self, parameter: nn.Parameter, axis: int, remembers: bool) -> None:
        self.axis = axis
        # A density is a share of this, so that growth adds tasks and not weights to each task.
        self.first_size = parameter.numel()
        shape = [size if index == axis else 1 for index, size in enumerate(parameter.shape)]
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.threshold = torch.zeros(shape, dtype=dtype, device=parameter.device, requires_grad=True)
        self.velocity = torch.zeros_like(self.threshold)
        self.loss_gradient = torch.zeros_like(self.threshold)
        self.shadow = torch.zeros_like(parameter) if remembers else None
        # Entries added in mid-task get a threshold of their own, which ramps up from zero. Under the
        # old one, the zeros of exact growth would never get far enough to survive.
        self.added: torch.Tensor | None = None
        self.added_threshold = torch.zeros_like(self.threshold)
        self._scratch = torch.empty_like(parameter)
        self._unit_counts = torch.zeros_like(self.threshold, dtype=torch.int32)
        # Whichever of those two the last `restore` left the kept entries in.
        self._kept = self._unit_counts
        super().__init__(parameter)

    def freeze(self, preserved: torch.Tensor) -> None:
        super().freeze(preserved)
        self._magnitude_bits = self._free_bits & torch.iinfo(self._free_bits.dtype).max

    @property
    def _other_axes(self) -> list[int]:
        return [axis for axis in range(self.parameter.ndim) if axis != self.axis]

    def latent(self) -> torch.Tensor:
        """W, before the mask."""
        weight = self.parameter.detach()
        return weight if self.shadow is None else weight + self.shadow

    def _bar(self) -> torch.Tensor:
        threshold = self.threshold.detach()
        if self.added is not None:
            threshold = torch.where(self.added, self.added_threshold, threshold)
        return threshold.to(self.parameter.dtype)

    def _fuse(self, kernel: str, entries: list[torch.Tensor | None], out: torch.Tensor) -> bool:
        by_unit = [self.threshold, out]
        return (
            self.axis == 0 and self.added is None and fused.run(kernel, [self.parameter, *entries], by_unit)
        )

    def read_gradient(self, loss_scale: torch.Tensor | None = None) -> None:
        """∂L/∂tᵢ = −Σⱼ ∂L/∂(W⊙M)ᵢⱼ · Wᵢⱼ · H(|Wᵢⱼ| − tᵢ). Preserved entries have no gradient by now."""
        if self.parameter.grad is None:
            self.loss_gradient.zero_()
            return
        assert self.shadow is not None
        if not self._fuse("threshold_gradient", [self.shadow, self.parameter.grad], self.loss_gradient):
            latent = self.latent()
            slope = surrogate_gradient(torch.abs(latent, out=self._scratch).sub_(self._bar()))
            if self.added is not None:
                slope.masked_fill_(self.added, 0)
            terms = slope.mul_(latent).mul_(self.parameter.grad)
            self.loss_gradient.copy_(terms.sum(self._other_axes, keepdim=True))
        if loss_scale is not None:
            self.loss_gradient.div_(loss_scale.to(self.loss_gradient))
        self.loss_gradient.neg_().nan_to_num_(0, 0, 0)

    def update_threshold(
        self, alpha: float, rate: float | torch.Tensor, momentum: float, skipped: torch.Tensor | None
    ) -> None:
        """Plain SGD. In Adam the thresholds would lose α, which it normalises away."""
        threshold = self.threshold.detach()
        before = [] if skipped is None else [(tensor, tensor.clone()) for tensor in self._moving()]
        self.velocity.mul_(momentum).add_(self.loss_gradient)
        # In closed form, so that neither a loss scale nor accumulation can change α.
        if self.threshold.grad is not None:
            self.velocity.sub_(threshold.neg().exp_(), alpha=alpha)
            self.threshold.grad = None
            if self.added is not None:
                self.added_threshold.add_(alpha * rate / (1 - momentum))
        threshold.sub_(self.velocity * rate).clamp_(min=0)
        for tensor, old in before:
            tensor.copy_(old.where(torch.as_tensor(skipped, device=old.device) > 0, tensor))

    def _moving(self) -> tuple[torch.Tensor, ...]:
        return self.threshold.detach(), self.velocity, self.added_threshold

    def restore(self) -> None:
        """Mask the free entries and put back the preserved ones."""
        if not self.stepped:
            super().restore()
            return
        if self._fuse("mask", [self.shadow, self._frozen_bits, self.preserved], self._unit_counts):
            self._kept = self._unit_counts
            return
        weight = bits(self.parameter)
        source = weight if self.shadow is None else bits(self.shadow.add_(self.parameter.detach()))
        kept = torch.bitwise_and(source, self._magnitude_bits, out=bits(self._scratch)).gt_(bits(self._bar()))
        torch.addcmul(self._frozen_bits, source, kept, out=weight)
        self._kept = kept
        if self.shadow is not None:
            source.addcmul_(source, kept, value=-1).bitwise_and_(self._free_bits)

    def reset_if_empty(self) -> None:
        """After `restore`: a layer that keeps 1% of its free weights or less starts its thresholds again."""
        is_alive = self._kept.sum(dtype=torch.int32) > self.free_count // 100
        for tensor in self._moving():
            tensor.mul_(is_alive)

    def least_budget(self) -> int:
        """With fewer, a small layer's units have too few inputs to work with, and it throttles the rest."""
        kernel_side = math.sqrt(math.prod(self.parameter.shape[2:]))
        per_unit = _LEAST_PER_UNIT * kernel_side
        return round(min(per_unit * self.parameter.shape[self.axis], _LEAST_SHARE * self.first_size))

    def prune_to(self, budget: int, progress: float, added_progress: float) -> None:
        """Set the thresholds that leave the share of weights due at this point of a cubic schedule."""
        magnitudes = self.latent().abs()
        bits(magnitudes).bitwise_and_(self._free_bits)
        free, pools = self.free_count, []
        if self.added is not None:
            added = magnitudes[self.added]
            pools.append((self.added_threshold, added, len(added), added_progress))
            magnitudes, free = magnitudes * ~self.added, free - len(added)
        pools.append((self.threshold.detach(), magnitudes, free, progress))
        # Never more than half of what is left, so that late tasks get less but not nothing.
        final = min(budget / max(free, 1), 0.5 if self.preserved_count else 1)
        for threshold, values, size, share in pools:
            count = round(size * (final + (1 - final) * (1 - min(share, 1)) ** 3))
            threshold.copy_(cutoff(values, count) if count < size else torch.zeros(()))

    def trained(self) -> torch.Tensor:
        return super().trained() & (self.parameter != 0)

    def preserve(self, entries: torch.Tensor) -> None:
        super().preserve(entries)
        self._restart()

    def _restart(self) -> None:
        for tensor in (*self._moving(), self.shadow):
            if tensor is not None:
                tensor.zero_()
        self.added = None

    def draw(self, entries: torch.Tensor, generator: torch.Generator) -> None:
        """Give these entries random values, of the size that a fresh layer has."""
        fan_in = self.parameter.numel() // self.parameter.shape[self.axis]
        noise = torch.empty(self.parameter.shape).uniform_(-1, 1, generator=generator) * fan_in**-0.5
        weight = self.parameter.detach()
        weight.copy_(torch.where(entries, noise.to(weight), weight))

    def redraw_dead_units(self, generator: torch.Generator) -> None:
        """A unit that was pruned whole gives no signal, so nothing could bring it back."""
        is_empty = ~(self.parameter != 0).any(self._other_axes, keepdim=True)
        taken = self.preserved if self.untrained is None else self.preserved | self.untrained
        self.draw(is_empty & ~taken, generator)

    def _floats(self) -> dict[str, torch.Tensor]:
        tensors = {"threshold": self.threshold.detach(), "velocity": self.velocity}
        if self.added is not None:
            tensors["young_threshold"] = self.added_threshold
        return tensors if self.shadow is None else {**tensors, "shadow": self.shadow}

    def state(self) -> State:
        state = {**super().state(), **self._floats()}
        if self.shadow is not None and not self.shadow.any():
            del state["shadow"]
        state["first_size"] = torch.tensor(self.first_size)
        return state if self.added is None else {**state, "young": pack(self.added)}

    def load(self, state: State) -> None:
        super().load(state)
        self._restart()
        self.added = self._optional_mask(state, "young")
        for key, tensor in self._floats().items():
            if key != "shadow" or key in state:
                tensor.copy_(state[key].view(tensor.shape))
        self.first_size = int(state["first_size"])

    def inherit(self, old: Gate, growth: TensorGrowth) -> None:
        super().inherit(old, growth)
        assert isinstance(old, Pruner)
        self.first_size = old.first_size
        units = along(growth, self.axis)
        self.threshold.detach().copy_(carry_tensor(old.threshold, units))
        self.velocity = carry_tensor(old.velocity, units)
        if old.shadow is not None:
            self.shadow = carry_tensor(old.shadow, growth)
        if old.stepped:
            self.added = carry_tensor(old.no_entries() if old.added is None else old.added, growth, True)


def cutoff(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """The value that at most `count` of the magnitudes exceed."""
    flat = magnitudes.flatten()
    if (rank := len(flat) - count) < 1:
        return flat.new_zeros(())
    if flat.is_cpu and flat.dtype == torch.float32:
        # numpy's selection is vectorised, and torch's is not.
        return torch.tensor(np.partition(flat.numpy(), rank - 1)[rank - 1])
    return flat.kthvalue(rank).values
