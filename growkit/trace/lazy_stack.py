"""Lazy tensors that are made block by block, so that only one expert of a stack is in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from growkit.torch_private import without_subclass_dispatch
from growkit.trace.lazy import LazyTensor, narrowest
from growkit.trace.operations import operation_name


class LazyStack(LazyTensor):
    """Its entries are those of its `blocks`, one after the other."""

    blocks: Sequence[LazyTensor]
    # Set if this is a stack of matrices with their axes swapped.
    transpose_of: LazyStack | None = None

    @staticmethod
    def joined(shape: Sequence[int], blocks: Sequence[LazyTensor]) -> LazyStack:
        stack = (
            torch.zeros((), dtype=blocks[0].dtype, device=blocks[0].device)
            .expand(*shape)
            .as_subclass(LazyStack)
        )
        stack.blocks, stack.make = blocks, partial(_joined, tuple(shape), blocks)
        return stack

    def load_last(self) -> torch.Tensor:
        self.blocks = ()
        return super().load_last()

    def on(self, device: torch.device) -> LazyTensor:
        blocks = [block.on(device) for block in self.blocks]
        return LazyStack.joined(self.shape, blocks) if blocks else super().on(device)

    def then(self, change: Callable[[torch.Tensor], None]) -> None:
        self.blocks = ()
        super().then(change)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, own = operation_name(func), args[0] if args else None
        if isinstance(own, LazyStack) and own.blocks and not kwargs:
            if name == "to" and len(args) == 2 and isinstance(args[1], torch.dtype) and args[1] != own.dtype:
                return LazyStack.joined(own.shape, [block.to(args[1]) for block in own.blocks])  # type: ignore[misc]
            if name == "transpose" and args[1:] == (-2, -1):
                return _transposed(own)
        if name == "grouped_mm" and (stack := getattr(args[1], "transpose_of", None)) is not None:
            return _grouped_product(args[0], stack, kwargs["offs"])
        return LazyTensor.__torch_function__(func, types, args, kwargs)


def _joined(shape: tuple[int, ...], blocks: Sequence[LazyTensor]) -> torch.Tensor:
    with without_subclass_dispatch():
        first = narrowest(blocks[0])
        if len(blocks) == 1:
            return first.clone(memory_format=torch.contiguous_format).view(shape)
        values = [first, *map(narrowest, blocks[1:])]
    return torch.cat([block.reshape(-1) for block in values]).view(shape)


def _transposed(stack: LazyStack) -> LazyStack:
    swapped = LazyStack.joined((*stack.shape[:-2], stack.shape[-1], stack.shape[-2]), stack.blocks)
    swapped.blocks, swapped.make, swapped.transpose_of = (), lambda: stack.make().mT, stack
    return swapped


def _grouped_product(x: torch.Tensor, stack: LazyStack, ends: torch.Tensor) -> torch.Tensor:
    """Each run of rows times its own matrix. An expert that has no rows is never made."""
    runs, results = x.tensor_split(ends.tolist()[:-1]), []
    for rows, blocks in zip(runs, parts_of(stack, len(stack)), strict=True):
        matrices = [b if b.ndim == 2 else _reshaped(b, (b.numel() // x.shape[1], x.shape[1])) for b in blocks]
        results.append(torch.cat([nn.functional.linear(rows, matrix) for matrix in matrices], -1))
    return torch.cat(results)


def _reshaped(block: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    return LazyTensor.of(shape, block.dtype, block.device, lambda: block.make().reshape(shape))


def joined(parts: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    """The tensor that has the entries of these, one after the other. It is lazy if they are."""
    if len(parts) == 1:
        return parts[0]
    blocks = [part for part in parts if isinstance(part, LazyTensor)]
    return (
        LazyStack.joined(shape, blocks) if len(blocks) == len(parts) else torch.cat(list(parts)).view(shape)
    )


def cut(tensor: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Undo `joined`, for parts of one shape."""
    if len(shapes) == 1:
        return [tensor]
    if not isinstance(tensor, LazyTensor):
        return list(tensor.reshape(len(shapes), *shapes[0]))
    parts, shape = parts_of(tensor, len(shapes)), shapes[0]
    return [LazyStack.joined(shape, part) if len(part) > 1 else _reshaped(part[0], shape) for part in parts]


def parts_of(tensor: LazyTensor, count: int) -> list[Sequence[LazyTensor]]:
    """Cut a tensor's entries into `count` equal runs, each as one or more blocks, which may be flat."""
    blocks: Sequence[LazyTensor] = getattr(tensor, "blocks", ())
    if not blocks or len({block.numel() for block in blocks}) > 1:
        blocks = [tensor]
    if not len(blocks) % count:
        return [
            blocks[start : start + len(blocks) // count]
            for start in range(0, len(blocks), len(blocks) // count)
        ]
    if count % len(blocks):
        blocks = [tensor]
    return [[run] for block in blocks for run in _runs(block, count // len(blocks))]


def _runs(block: LazyTensor, count: int) -> list[LazyTensor]:
    """The block is made once for runs that are asked for in order, and let go after the last."""
    size, kept = math.prod(block.shape) // count, list[torch.Tensor]()

    def make(index: int) -> torch.Tensor:
        whole = kept.pop() if kept else block.make().reshape(-1)
        if index < count - 1:
            kept.append(whole)
        return whole[index * size :][:size]

    return [LazyTensor.of((size,), block.dtype, block.device, partial(make, index)) for index in range(count)]
