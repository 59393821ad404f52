"""Trace without doing the arithmetic of the large layers, when only shapes matter."""

from functools import cache
from typing import Any

import torch

from growkit.trace.result_shapes import result_shape
from growkit.trace.sizes import plain

_LARGE = frozenset({"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))})
# Once values are lost, these too are run just once for each form of call on a batch of activations.
_COSTLY = frozenset(
    """
    batch_norm layer_norm adaptive_avg_pool2d scaled_dot_product_attention
    relu silu gelu sigmoid add mul neg pow rsqrt mean
    """.split()  # noqa: SIM905
)
# These treat each image of a batch by itself.
_BY_SAMPLE = ("batch_norm", "adaptive_avg_pool2d")
# They let a tensor's values decide a branch or a shape.
_READS_VALUES = frozenset(
    """
    item bool int float index tolist numpy array dlpack equal allclose is_nonzero contains
    nonzero argwhere masked_select unique unique_consecutive bincount histc topk sort argsort argmax
    torchvision.nms
    """.split()  # noqa: SIM905
)
_MAY_READ = _READS_VALUES | {"getitem", "where"}
_HASHED = frozenset({int, float, bool, str, tuple, type(None)})


class NeedsValues(BaseException):
    """The model looks at values that were skipped. Not an Exception, which the model might catch."""


class Shortcut:
    """Runs operations for a trace, with zeros of the right shape for the results of the costly ones."""

    def __init__(self) -> None:
        self.has_skipped = False
        # Repeated blocks make the same calls. None stands for a result that is the first argument.
        self._results: dict[Any, torch.Tensor | None] = {}
        self._zeros = cache(torch.zeros)

    def call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_large = name in _LARGE and len(args) > 1 and args[0].ndim >= args[1].ndim and args[1].is_leaf
        if not is_large and not (self.has_skipped and name in _COSTLY and _is_activation(args, kwargs)):
            result = func(*args, **kwargs)
            if self.has_skipped and name in _MAY_READ and _reads_values(name, args, result):
                raise NeedsValues
            return result
        self.has_skipped = True
        forms = [a if type(a) in _HASHED else _form(a) for a in (*args, *kwargs.values())]
        key = (func, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled(), *kwargs, *forms)
        try:
            found = self._results[key]
        except KeyError:
            is_image = name in _BY_SAMPLE and args[0].ndim == 4 and not kwargs.get("training")
            found = self._results[key] = self._first(func, name, args, kwargs, is_large or is_image)
        # Results share memory, but not on a GPU, where an index made from their sums may be fatal.
        return args[0] if found is None else found.detach() if found.is_cpu else torch.zeros_like(found)

    def _first(self, func: Any, name: str, args: Any, kwargs: Any, is_by_sample: bool) -> torch.Tensor | None:
        if not is_by_sample:
            return None if (result := func(*args, **kwargs)) is args[0] else result
        if shape := result_shape(name, args, kwargs):
            return self._zeros(shape, dtype=args[0].dtype, device=args[0].device)
        # An empty batch still checks the shapes and gives the result's.
        empty = func(args[0][:0], *args[1:], **kwargs)
        return self._zeros((len(args[0]), *empty.shape[1:]), dtype=empty.dtype, device=empty.device)


def _is_activation(args: Any, kwargs: Any) -> bool:
    """Whether a call works on a batch of activations, and not on sizes or indices."""
    is_tensor = bool(args) and type(args[0]) is torch.Tensor and "out" not in kwargs
    return is_tensor and args[0].ndim > 2 and args[0].is_floating_point() and not args[0].is_nested


def _form(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype
    return tuple(argument) if isinstance(argument, list) else plain(argument)


def _reads_values(name: str, args: Any, result: Any) -> bool:
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(item, torch.Tensor) and item.dtype == torch.bool for item in index)
    if name in ("bool", "int", "float"):
        return not isinstance(result, torch.Tensor)
    return name in _READS_VALUES or (name == "where" and len(args) == 1)
