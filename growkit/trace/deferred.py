"""Weights that exist only while an operation uses them, so that two large models never share the memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from growkit.trace.operations import operation_name

# Below this many entries a tensor is not worth making twice.
LARGE = 2**16
# A block of this many entries stays in the processor's cache between its conversion and its use.
_BLOCK = 2**17
_DESCRIBING = frozenset(
    """
    shape size dim ndim numel len dtype device layout itemsize hash requires_grad is_floating_point
    is_complex is_cuda is_meta is_leaf is_nested
    """.split()  # noqa: SIM905
)


class Deferred(torch.Tensor):
    """It has a shape, dtype and device, and calls `make` for its values, which may be of another dtype."""

    make: Callable[[], torch.Tensor]

    @staticmethod
    def of(
        shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], torch.Tensor]
    ) -> Deferred:
        deferred = torch.zeros((), dtype=dtype, device=device).expand(*shape).as_subclass(Deferred)
        deferred.make = make
        return deferred

    def load(self) -> torch.Tensor:
        return self.make().to(self.dtype)

    def load_last(self) -> torch.Tensor:
        """The values, for the last time: whatever they were made from can then be freed."""
        values = self.load()
        del self.make
        return values

    def overwrite(self, axis: int, rows: list[int], values: torch.Tensor) -> None:
        """Only for a tensor that `make` creates anew each time."""
        make = self.make

        def patched() -> torch.Tensor:
            whole = make()
            whole.movedim(axis, 0)[rows] = values
            return whole

        self.make = patched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING:
                return func(*args, **kwargs)
            if name == "detach":
                return args[0]
            if name == "to" and len(args) == 2 and isinstance(args[1], torch.dtype) and not kwargs:
                return _cast(*args)
            if name in ("embedding", "linear") and len(args) > 1 and isinstance(args[1], Deferred):
                (x, _, *rest), kwargs = _loaded(((args[0], None, *args[2:]), kwargs))
                if name == "linear":
                    return _linear(x, args[1], *rest, **kwargs)
                return func(x, narrowest(args[1]), *rest, **kwargs).to(args[1].dtype)
            args, kwargs = _loaded((args, kwargs))
            return func(*args, **kwargs)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """For use in a `make`, which runs where a deferred tensor no longer loads by itself."""
    return tensor.load() if isinstance(tensor, Deferred) else tensor.detach()


def _loaded(arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda item: item.load() if isinstance(item, Deferred) else item)


def _cast(tensor: Deferred, dtype: torch.dtype) -> Deferred:
    if dtype == tensor.dtype:
        return tensor
    # Going up from a dtype that rounded the values must not bring the lost digits back.
    return Deferred.of(tensor.shape, dtype, tensor.device, lambda: narrowest(tensor))


def narrowest(tensor: Deferred) -> torch.Tensor:
    values = tensor.make()
    return (
        values if torch.promote_types(values.dtype, tensor.dtype) == tensor.dtype else values.to(tensor.dtype)
    )


def _linear(x: torch.Tensor, weight: Deferred, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], len(weight))
    values = narrowest(weight)
    if values.dtype == weight.dtype:
        return nn.functional.linear(x, values, bias)
    blocks = values.split(max(1, _BLOCK // values.shape[1]))
    result = torch.cat([nn.functional.linear(x, block.to(weight.dtype)) for block in blocks], -1)
    return result if bias is None else result + bias
