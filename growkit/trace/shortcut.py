"""Trace without doing the arithmetic of the large layers, when only shapes matter."""

from typing import Any

import torch

_LARGE = frozenset({"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))})
# Once values are lost, these too are run just once for each form of call.
_COSTLY = frozenset({"batch_norm", "layer_norm", "adaptive_avg_pool2d"})
# They let a tensor's values decide a branch or a shape.
_READS_VALUES = frozenset(
    """
    item bool int float index tolist numpy array dlpack equal allclose is_nonzero contains
    nonzero argwhere masked_select unique unique_consecutive bincount histc topk sort argsort argmax
    torchvision.nms
    """.split()  # noqa: SIM905
)


class NeedsValues(BaseException):
    """The model looks at values that were skipped. Not an Exception, which the model might catch."""


class Shortcut:
    def __init__(self) -> None:
        self.has_skipped = False
        # Repeated blocks make the same calls: the shape and options of each one's result.
        self._results: dict[Any, tuple[tuple[int, ...], dict[str, Any]]] = {}

    def call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_large = name in _LARGE and len(args) > 1 and args[0].ndim >= args[1].ndim and args[1].is_leaf
        if is_large or (self.has_skipped and name in _COSTLY):
            self.has_skipped = True
            key = (func, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled(), *kwargs)
            key += tuple(map(_form, (*args, *kwargs.values())))
            if key not in self._results:
                # An empty batch still checks the shapes and gives the result's.
                found = func(args[0][:0], *args[1:], **kwargs) if is_large else func(*args, **kwargs)
                shape = (len(args[0]), *found.shape[1:]) if is_large else tuple(found.shape)
                self._results[key] = shape, {"dtype": found.dtype, "device": found.device}
            shape, options = self._results[key]
            return torch.zeros(shape, **options)
        result = func(*args, **kwargs)
        if self.has_skipped and _reads_values(name, args, result):
            raise NeedsValues
        return result


def _form(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype
    return tuple(argument) if isinstance(argument, list) else argument


def _reads_values(name: str, args: Any, result: Any) -> bool:
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(item, torch.Tensor) and item.dtype == torch.bool for item in index)
    if name in ("bool", "int", "float"):
        return not isinstance(result, torch.Tensor)
    return name in _READS_VALUES or (name == "where" and len(args) == 1)
