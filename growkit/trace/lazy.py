"""Weights that exist only while an operation uses them, so that two large models never share the memory."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy
import torch
from torch import fx, nn

from growkit.torch_private import without_subclass_dispatch
from growkit.trace.operations import operation_name

# Below this many entries a tensor is not worth making twice.
LARGE = 2**16
# A block of this many entries stays in the processor's cache between its conversion and its use.
_BLOCK = 2**19
# A weight keeps its products with this many inputs.
_PRODUCTS = 8
_DESCRIBING = frozenset(
    """
    shape size dim ndim numel len dtype device layout itemsize hash requires_grad is_floating_point
    is_complex is_cuda is_meta is_leaf is_nested
    """.split()  # noqa: SIM905
)
_is_shapes_only: ContextVar[bool] = ContextVar("is_shapes_only", default=False)
is_shapes_only = _is_shapes_only.get


@contextmanager
def shapes_only() -> Iterator[None]:
    """Inside, no lazy tensor is made, and whatever uses one gets zeros. So only shapes mean anything."""
    token = _is_shapes_only.set(True)
    try:
        yield
    finally:
        _is_shapes_only.reset(token)


class LazyTensor(torch.Tensor):
    """A tensor with a shape, dtype and device, whose values `make` produces at each use, in any dtype."""

    make: Callable[[], torch.Tensor]
    # For a weight that stays on disk: its products so far, by a hash of the input. A deepened model gives its
    # old layers the inputs that they had, so it is verified without reading their weights again.
    products: dict[Any, torch.Tensor] | None = None

    @staticmethod
    def of(
        shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], torch.Tensor]
    ) -> LazyTensor:
        lazy = torch.zeros((), dtype=dtype, device=device).expand(*shape).as_subclass(LazyTensor)
        lazy.make = make
        return lazy

    def load(self) -> torch.Tensor:
        return narrowest(self).to(self.dtype)

    def load_last(self) -> torch.Tensor:
        """Make the values for the last time: whatever they were made from can then be freed."""
        values = self.load()
        # FSDP resizes the storage of a parameter, which numpy's and a file's don't allow.
        kept = values if values.untyped_storage().resizable() else values.clone()
        self.make, self.products = kept.detach, None
        return kept

    def copied(self) -> LazyTensor:
        """Return a lazy tensor with the same values, in memory of their own."""
        # A weight on disk is read anew at each use anyway.
        make = self.make if self.products is not None else lambda: self.make().clone()
        twin = LazyTensor.of(self.shape, self.dtype, self.device, make)
        twin.products = self.products
        return twin

    def on(self, device: torch.device) -> LazyTensor:
        """Return a lazy tensor whose values are made as they are now, and then go to `device`."""
        moved = LazyTensor.of(self.shape, self.dtype, device, self.make)
        moved.products = None if self.products is None else {}
        return moved

    @contextmanager
    def loaded(self) -> Iterator[torch.Tensor]:
        """Inside, the values are made only once."""
        make, values = self.make, self.make()
        self.make = lambda: values
        try:
            yield values
        finally:
            self.make = make

    def then(self, change: Callable[[torch.Tensor], None]) -> None:
        """Change the values in place whenever they are made, which has to be anew each time."""
        make = self.make

        def changed() -> torch.Tensor:
            change(values := make())
            return values

        self.make, self.products = changed, None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        with without_subclass_dispatch():
            if name in _DESCRIBING:
                return func(*args, **kwargs)
            if name == "detach":
                return args[0]
            if name == "to" and len(args) == 2 and isinstance(args[1], torch.dtype) and not kwargs:
                return _cast(*args)
            if name in ("embedding", "linear") and len(args) > 1 and isinstance(args[1], LazyTensor):
                (x, _, *rest), kwargs = _loaded(((args[0], None, *args[2:]), kwargs))
                if name == "linear":
                    return _linear(x, args[1], *rest, **kwargs)
                return func(x, narrowest(args[1]), *rest, **kwargs).to(args[1].dtype)
            args, kwargs = _loaded((args, kwargs))
            return func(*args, **kwargs)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values. Inside a `make`, a lazy tensor does not load by itself."""
    return tensor.load() if isinstance(tensor, LazyTensor) else tensor.detach()


def mapped(
    tensor: torch.Tensor, shape: Sequence[int], change: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Return `change(tensor)`, which has the given shape. Of a lazy tensor it is lazy too."""
    if not isinstance(tensor, LazyTensor):
        return change(tensor)
    return LazyTensor.of(shape, tensor.dtype, tensor.device, lambda: change(tensor.load()))


def _loaded(arguments: Any) -> Any:
    return fx.node.map_aggregate(
        arguments, lambda item: item.load() if isinstance(item, LazyTensor) else item
    )


def _cast(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    if dtype == tensor.dtype:
        return tensor
    # Going up from a dtype that rounded the values must not bring the lost digits back.
    cast = LazyTensor.of(tensor.shape, dtype, tensor.device, lambda: narrowest(tensor))
    cast.products = tensor.products if dtype.itemsize > tensor.itemsize else None
    return cast


def narrowest(tensor: LazyTensor) -> torch.Tensor:
    """Make a lazy tensor's values in the smallest dtype that loses nothing of them."""
    if is_shapes_only():
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    values = tensor.make().to(tensor.device)
    return (
        values if torch.promote_types(values.dtype, tensor.dtype) == tensor.dtype else values.to(tensor.dtype)
    )


def _linear(x: torch.Tensor, weight: LazyTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], len(weight))
    if is_shapes_only():
        return (x[..., :1] * 0).expand(*x.shape[:-1], len(weight)).contiguous()
    if weight.products is None or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return _product(x, weight, bias)
    key = x.shape, hashlib.sha1(x.detach().cpu().contiguous().numpy().data, usedforsecurity=False).digest()
    if key not in weight.products:
        if len(weight.products) == _PRODUCTS:
            weight.products.popitem()
        weight.products[key] = _product(x.detach(), weight, None)
    # No gradient is taken through weights on disk, but its way is followed.
    result = weight.products[key] + x[..., :1] * 0
    return result if bias is None else result + bias


def _product(x: torch.Tensor, weight: LazyTensor, bias: torch.Tensor | None) -> torch.Tensor:
    values = narrowest(weight)
    if values.dtype == weight.dtype:
        return nn.functional.linear(x, values, bias)
    rows = max(1, _BLOCK // values.shape[1])
    raised = values.new_empty(values[:rows].shape, dtype=weight.dtype)
    result = torch.cat([nn.functional.linear(x, raised[: len(b)].copy_(b)) for b in values.split(rows)], -1)
    return result if bias is None else result + bias


def short_lived(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate an empty tensor through numpy, whose huge pages the system hands out faster."""
    memory = numpy.empty(math.prod(shape) * dtype.itemsize, numpy.uint8)
    return torch.from_numpy(memory).view(dtype).view(*shape)
