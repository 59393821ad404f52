"""Ways to run a model other than as it is."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from growkit.trace.containers import output_tensors
from growkit.trace.lazy import LazyTensor
from growkit.trace.operations import operation_name

NOISES = frozenset("rand randn rand_like randn_like normal uniform exponential bernoulli".split())  # noqa: SIM905
_INDEXING = (
    "embedding",
    "index",
    "gather",
    "scatter",
    "getitem",
    "setitem",
    "take",
    "one_hot",
    "loss",
    "entropy",
)


class FixedNoise(TorchFunctionMode):
    """Switches dropout off and makes noise constant. A seed won't do: a wider tensor draws other numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        result = func(*args, **kwargs)
        is_noise = name in NOISES and not kwargs.get("generator")
        return result.fill_(1 if name == "bernoulli" else 0.7) if is_noise else result


class SideEffect(Exception):
    """A call that nobody asked for would change the weights, or does not end."""


class SideEffectGuard(TorchFunctionMode):
    """Stops a call that growkit made up before it writes to a parameter, or after so many operations."""

    def __init__(self, parameters: Iterable[torch.Tensor] = (), operations: float = float("inf")) -> None:
        super().__init__()
        self.weights = {_memory(tensor) for tensor in parameters} - {0}
        self.operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, own_name = kwargs or {}, getattr(func, "__name__", "")
        self.operations -= 1
        if self.operations < 0 or own_name in ("backward", "register_hook"):
            raise SideEffect(own_name)
        writes = own_name.endswith("_") != own_name.endswith("__") or own_name.startswith(("__set", "__i"))
        written = [
            *(args[:1] or kwargs.values() if writes or kwargs.get("inplace") else ()),
            kwargs.get("out"),
        ]
        reads = own_name in ("__int__", "__index__", "__iter__", "__invert__")
        if not reads and any(_memory(tensor) in self.weights for tensor in output_tensors(written)):
            raise SideEffect(own_name)
        if torch.cuda.is_initialized() and any(word in operation_name(func) for word in _INDEXING):
            # An index out of range is an exception on the CPU, and the end of the process's use of a GPU.
            on_cpu: Any = fx.node.map_aggregate((args, kwargs), _to_cpu)
            func(*on_cpu[0], **on_cpu[1])
        return func(*args, **kwargs)


def _to_cpu(item: Any) -> Any:
    return item.to("cpu", copy=True) if isinstance(item, torch.Tensor) else item


def _memory(tensor: torch.Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not isinstance(tensor, LazyTensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
