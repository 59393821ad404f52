"""Move the pruning thresholds of many weights and apply them, in a fixed number of operations."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from growkit.sparse.pruner import Pruner, ascending
from growkit.torch_private import foreach


def surrogate_gradient(x: torch.Tensor) -> torch.Tensor:
    """The mask's surrogate derivative: 2 − 4|x| up to 0.4, then 0.4 up to 1. Overwrites x."""
    # Capping |x| at 0.4 gives the plateau; sending |x| > 1 to 0.5 gives the zero.
    beyond = torch.gt(x.abs_(), 1, out=torch.empty_like(x))
    return x.clamp_(max=0.4).add_(beyond, alpha=0.1).mul_(-4).add_(2)


class _Vector:
    """A value for every entry of some weights, unit after unit, with a view in the shape of each weight."""

    def __init__(self, pruners: Sequence[Pruner], values: Sequence[torch.Tensor] = ()) -> None:
        sizes = [pruner.parameter.numel() for pruner in pruners]
        self.all, self.views = pruners[0].parameter.new_zeros(sum(sizes)), []
        for pruner, part in zip(pruners, self.all.split(sizes), strict=True):
            # In the weight's own layout, such as channels last, as far as the units come first.
            like = pruner.parameter.movedim(pruner.axis, 0)
            order = [0, *sorted(range(1, like.ndim), key=like.stride, reverse=True)]
            view = part.view([like.shape[axis] for axis in order]).movedim(list(range(like.ndim)), order)
            self.views.append(view.movedim(0, pruner.axis))
        if values:
            self.read(values)

    def read(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        foreach("copy_", self.views, values)
        return self.all


class Thresholds:
    """The pruners of one device, dtype and optimizer group, with their tensors laid end to end.

    From then on each pruner's thresholds and shadow are views of the vectors here. No method reads a value
    on the device, and all need `torch.no_grad()`. The caller puts back the preserved entries that they mask.
    """

    def __init__(self, pruners: Sequence[Pruner], group: int) -> None:
        self.pruners, self.group, self.weights = pruners, group, [pruner.parameter for pruner in pruners]
        self.threshold, self.velocity, self.young_threshold = map(
            self._join, ("threshold", "velocity", "young_threshold")
        )
        self.loss_gradient = torch.zeros_like(self.threshold)
        # Room for the weights, their gradients or their mask.
        self.values = _Vector(pruners)
        self._columns = [p.threshold.view(-1, *[1] * (p.parameter.ndim - 1 - p.axis)) for p in pruners]
        self.free = _Vector(pruners, [~pruner.preserved for pruner in pruners]).all
        self.young_counts = [0 if pruner.young is None else int(pruner.young.sum()) for pruner in pruners]
        self.young = (
            _Vector(pruners, [p.mask(p.young) for p in pruners]).all if any(self.young_counts) else None
        )
        self.shadow = None
        if shadows := [pruner.shadow for pruner in pruners if pruner.shadow is not None]:
            self.shadow = _Vector(pruners, shadows)
            for pruner, view in zip(pruners, self.shadow.views, strict=True):
                pruner.shadow = view
        self.layer_of_unit = self._on_device([n for n, p in enumerate(pruners) for _ in range(p.units)])
        self.fan_ins = self._on_device([p.parameter.numel() // p.units for p in pruners])[self.layer_of_unit]
        self.least_kept = self._on_device([pruner.free_count // 100 for pruner in pruners])

    def _join(self, key: str) -> torch.Tensor:
        joined = torch.cat([getattr(pruner, key) for pruner in self.pruners])
        for pruner, part in zip(self.pruners, joined.split([p.units for p in self.pruners]), strict=True):
            setattr(pruner, key, part)
        return joined

    def _on_device(self, numbers: list[Any]) -> torch.Tensor:
        return torch.tensor(numbers).to(self.threshold.device, non_blocking=True)

    def _by_entry(self, by_unit: torch.Tensor) -> torch.Tensor:
        return by_unit.repeat_interleave(self.fan_ins, output_size=len(self.free))

    def _margins(self) -> torch.Tensor:
        """Replace each weight in `values` by the distance of its magnitude above its threshold."""
        magnitudes = self.values.all.abs_()
        if magnitudes.is_cpu and self.young is None:
            # Broadcasting is much faster on a CPU, but on a GPU it would launch a kernel for each layer.
            foreach("sub_", self.values.views, self._columns)
            return magnitudes
        bars = self._by_entry(self.threshold)
        if self.young is not None:
            bars.lerp_(self._by_entry(self.young_threshold), self.young.to(bars))
        return magnitudes.sub_(bars)

    def _latent(self) -> torch.Tensor:
        """The weights before the mask."""
        values = self.values.read(self.weights)
        return values if self.shadow is None else values.add_(self.shadow.all)

    def read_gradient(self, loss_scale: torch.Tensor | None) -> None:
        """∂L/∂tᵢ = −Σⱼ ∂L/∂(W⊙M)ᵢⱼ · Wᵢⱼ · H(|Wᵢⱼ| − tᵢ). Preserved entries have no gradient by now."""
        terms = self._latent().clone().mul_(surrogate_gradient(self._margins()))
        terms.mul_(
            self.values.read([torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights])
        )
        if self.young is not None:
            terms.mul_(1 - self.young)
        sums = torch.segment_reduce(terms.to(self.threshold), "sum", lengths=self.fan_ins, unsafe=True)
        self.loss_gradient = sums.div_(-1 if loss_scale is None else -loss_scale.to(sums)).nan_to_num_(
            0, 0, 0
        )

    def update(self, alpha: float, settings: dict[str, Any], skipped: torch.Tensor | None) -> None:
        """Take a step of plain SGD, with an optimizer group's `settings`. Adam would normalise α away.

        The penalty's gradient is in closed form, so that neither a loss scale nor accumulation changes α.
        """
        rate, momentum = settings["lr"], settings.get("momentum", settings.get("betas", (0.0,))[0])
        velocity = self.velocity * momentum + self.loss_gradient - alpha * self.threshold.neg().exp_()
        steps = [
            (self.velocity, velocity),
            (self.threshold, (self.threshold - velocity * rate).clamp_(min=0)),
        ]
        if self.young is not None:
            steps.append((self.young_threshold, self.young_threshold + alpha * rate / (1 - momentum)))
        for old, new in steps:
            old.copy_(new if skipped is None else old.where(torch.as_tensor(skipped).to(old) > 0, new))

    def apply(self, resets: bool = False) -> None:
        """Zero the weights that don't exceed their thresholds.

        With `resets`, a layer that keeps 1% of its free weights or less starts its thresholds again.
        """
        latent = self._latent()
        if self.shadow is None:
            self._margins().gt_(0)
            foreach("mul_", self.weights, self.values.views)
            return
        shadow = self.shadow.all.copy_(latent.mul_(self.free))
        kept = self._margins().gt_(0)
        if resets:
            is_alive = torch.stack(foreach("norm", self.values.views, 1)) > self.least_kept
            foreach(
                "mul_",
                [self.threshold, self.velocity, self.young_threshold],
                [is_alive[self.layer_of_unit]] * 3,
            )
        shadow.sub_(kept.mul_(shadow))
        foreach("copy_", self.weights, self.values.views)

    def aim(self, budgets: Sequence[int], progress: float, young_progress: float) -> None:
        """Set the thresholds that leave the share of weights due at this point of a cubic schedule."""
        sizes, counts = [], []
        for pruner, budget, young in zip(self.pruners, budgets, self.young_counts, strict=True):
            free = pruner.free_count - young
            # Never more than half of what is left, so that late tasks get less but not nothing.
            final = min(budget / max(free, 1), 0.5 if pruner.preserved_count else 1)
            sizes += [pruner.parameter.numel() - young, young]
            for size, share in ((free, progress), (young, young_progress)):
                count = round(size * (final + (1 - final) * (1 - min(share, 1)) ** 3))
                counts.append(count if count < size else None)
        # One sort ranks every layer's old and young entries: their pool, then the bits of their magnitude.
        pools = self._by_entry(2 * self.layer_of_unit).add_(0 if self.young is None else self.young.long())
        keys = pools.mul_(2**32).add_(self._latent().abs_().mul_(self.free).float().view(torch.int32))
        ranks = self._on_device(
            [-1 if n is None else end - n - 1 for end, n in zip(accumulate(sizes), counts, strict=True)]
        )
        cutoffs = (ascending(keys)[ranks] % 2**32).int().view(torch.float32).where(ranks >= 0, 0)
        foreach(
            "copy_", [self.threshold, self.young_threshold], cutoffs.view(-1, 2)[self.layer_of_unit].unbind(1)
        )
