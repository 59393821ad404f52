"""Grow one tensor at a time."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from functools import partial

import torch

from growkit.plan.resizing import DRAWN, AxisGrowth, Fill, Resizing, Run, TensorGrowth
from growkit.trace.lazy import LazyTensor, short_lived, values_of


def seeded(*key: object) -> torch.Generator:
    """A generator that depends on nothing but the key, so that tensors can be grown in any order."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def _blocks(
    growth: TensorGrowth, old: torch.Tensor, new: torch.Tensor
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The matching views of the old entries in the old tensor and in the new."""
    blocks = []
    for choice in itertools.product(*(list(axis.placed()) for axis in growth.axes)):
        source, target = old, new
        for axis, (run, old_start, new_start) in zip(growth.axes, choice, strict=True):
            source = source.narrow(axis.axis, old_start, run.kept)
            target = target.narrow(axis.axis, new_start, run.kept)
        blocks.append((source, target))
    return blocks


def carry_tensor(
    old: torch.Tensor, growth: TensorGrowth, fill: float | torch.Tensor = 0, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The old entries in their new places, and `fill` everywhere else."""
    new = _empty(old, growth) if out is None else out
    for source, target in _blocks(growth, old.detach(), new):
        target.copy_(source)
    for axis in growth.axes:
        for run, _, start in axis.placed():
            new.narrow(axis.axis, start + run.kept, run.added).fill_(fill)
        new.narrow(axis.axis, axis.reused.start, len(axis.reused)).fill_(fill)
    return new


def _empty(old: torch.Tensor, growth: TensorGrowth) -> torch.Tensor:
    layout = torch.contiguous_format
    for candidate, rank in ((torch.channels_last, 4), (torch.channels_last_3d, 5)):
        if old.ndim == rank and not old.is_contiguous() and old.is_contiguous(memory_format=candidate):
            layout = candidate
    shape = growth.new_shape(tuple(old.shape))
    return torch.empty(shape, dtype=old.dtype, device=old.device, memory_format=layout)


def old_part(new: torch.Tensor, growth: TensorGrowth) -> torch.Tensor:
    """The entries of a grown tensor that were there before."""
    for axis in growth.axes:
        new = new.index_select(axis.axis, torch.tensor(axis.old_positions(), device=new.device))
    return new


def grow_tensors(tensors: Mapping[str, torch.Tensor], step: Resizing) -> dict[str, torch.Tensor]:
    """A lazy tensor grows into a lazy one."""
    grown = {}
    for name, growth in step.tensors.items():
        old = tensors[name]
        needed = {key: tensors[key] for key in (name, growth.scaled_by) if key}
        make = partial(grow_tensor, name, needed, growth, step)
        shape, dtype = growth.new_shape(tuple(old.shape)), _exact_dtype(old, growth)
        grown[name] = LazyTensor.of(shape, dtype, old.device, make) if isinstance(old, LazyTensor) else make()
    return grown


def _exact_dtype(old: torch.Tensor, growth: TensorGrowth) -> torch.dtype:
    is_too_coarse = growth.rounds and old.is_floating_point()
    return torch.promote_types(old.dtype, torch.float32) if is_too_coarse else old.dtype


@torch.no_grad()
def grow_tensor(
    name: str, tensors: Mapping[str, torch.Tensor], growth: TensorGrowth, step: Resizing
) -> torch.Tensor:
    """A 16-bit tensor comes back in float32 if its exactness needs that."""
    source, scale = tensors[name], None
    if growth.values is not None:
        table = torch.tensor(growth.values, dtype=torch.float64).view(growth.new_shape(tuple(source.shape)))
        return table.to(source.device, source.dtype)
    old = growth.rescaled(values_of(source).to(_exact_dtype(source, growth)))
    if growth.scaled_by:
        scale = (
            step.tensors[growth.scaled_by].rescaled(values_of(tensors[growth.scaled_by]).to(old)).flatten()
        )
    is_transient = isinstance(source, LazyTensor) and old.is_cpu and old.is_contiguous()
    memory = short_lived(growth.new_shape(tuple(old.shape)), old.dtype) if is_transient else None
    new = carry_tensor(old, growth, out=memory)
    # The shape is part of the seed, or a second growth would repeat the rows of the first.
    filler = _Filler(old, new, growth, scale, seeded(step.seed, name, tuple(old.shape)))
    for axis in growth.axes:
        for run, _, start in axis.placed():
            if run.added:
                filler.fill(axis, run, start + run.kept)
    if growth.padding_row is not None:
        _clear_padding_row(new, growth, growth.padding_row)
    return new


def _clear_padding_row(table: torch.Tensor, growth: TensorGrowth, row: int) -> None:
    """The row gets no gradient, so whatever was drawn for it would stay for ever."""
    axes = {axis.axis: axis for axis in growth.axes}
    if 1 in axes:
        table[axes[0].old_positions()[row] if 0 in axes else row, axes[1].new_positions(*DRAWN)] = 0


def _typical(values: torch.Tensor) -> torch.Tensor:
    magnitude = values.abs().mean()
    return torch.where(magnitude > 0, magnitude, 1.0)


class _Filler:
    def __init__(
        self,
        old: torch.Tensor,
        new: torch.Tensor,
        growth: TensorGrowth,
        scale: torch.Tensor | None,
        generator: torch.Generator,
    ) -> None:
        self.old, self.new, self.scale, self.generator = old, new, scale, generator
        self.std, self.correction, self.shift = growth.std, growth.correction, growth.shift

    def _normal(self, shape: torch.Size) -> torch.Tensor:
        noise = torch.randn(shape, generator=self.generator)
        return noise.to(self.new.device, torch.promote_types(self.new.dtype, noise.dtype))

    def _uniform(self, shape: tuple[int, ...], low: float, high: float) -> torch.Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self.generator).to(self.new)

    def fill(self, axis: AxisGrowth, run: Run, start: int) -> None:
        # With the axis in front, a run is a plain slice.
        whole = self.new.movedim(axis.axis, 0)
        block, sources = whole[start : start + run.added], whole[start - run.span : start]
        match run.fill:
            case Fill.ZERO | Fill.ONE:
                block.fill_(run.fill is Fill.ONE)
            case Fill.RANDOM:
                block.copy_(self._normal(block.shape).mul_(self.std))
            case Fill.NOISE:
                spread = self.old.std(correction=0)
                block.copy_(self._normal(block.shape) * torch.where(spread > 0, spread, 0.02))
            case Fill.POSITIVE:
                block.copy_(self._uniform(block.shape, 0.1, 0.5))
            case Fill.TYPICAL:
                block.fill_(_typical(self.old))
            case Fill.MEAN:
                block.copy_(self._mean(whole, axis) + self.shift)
            case Fill.COPY:
                block.copy_(sources[torch.arange(run.added, device=block.device) % run.span])
            case Fill.SPLIT:
                self._split(block, sources)
            case Fill.BALANCED:
                copies = self._normal(block.shape).unflatten(0, (-1, run.span)) * self.std
                block.copy_((copies - copies.mean(0)).flatten(0, 1))
            case Fill.STANDARD:
                block.copy_(self._standard(whole[axis.old_positions()], block.shape, run.span))

    def _standard(self, old: torch.Tensor, shape: torch.Size, span: int) -> torch.Tensor:
        """Both have their columns in front, and their rows next."""
        row = [0, *range(2, old.ndim)]
        variance, mean = torch.var_mean(old, row, correction=self.correction, keepdim=True)
        copies = self._normal(shape).unflatten(0, (-1, span))
        balanced = (copies - copies.mean(0)).flatten(0, 1)
        return mean + balanced * (variance / balanced.square().mean(row, keepdim=True)).sqrt()

    def _mean(self, whole: torch.Tensor, axis: AxisGrowth) -> torch.Tensor:
        total = torch.zeros_like(whole[0], dtype=torch.promote_types(whole.dtype, torch.float32))
        for run, old_start, start in axis.placed():
            rows = whole[start : start + run.kept].to(total.dtype)
            if self.scale is not None:
                weights = self.scale[old_start : old_start + run.kept] / _typical(self.scale)
                rows = rows * weights.view(-1, *[1] * total.ndim)
            total += rows.sum(0)
        return total / axis.old_size

    def _split(self, block: torch.Tensor, sources: torch.Tensor) -> None:
        for copies in block.split(len(sources)):
            # With one share for a whole channel, Adam would move the copy just as it moves the original.
            share = self._uniform(copies.shape, 0.05, 1.7 / (1 + math.ceil(len(block) / len(sources))))
            copies.copy_(sources[: len(copies)] * share)
            sources[: len(copies)] -= copies
