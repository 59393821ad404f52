"""Trace without doing the arithmetic of the large layers, when only shapes matter."""

from typing import Any

import torch

_LARGE = frozenset({"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))})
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

    def call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in _LARGE and len(args) > 1 and args[0].ndim >= args[1].ndim and args[1].is_leaf:
            # An empty batch still checks the shapes and gives the result's.
            empty = func(args[0][:0], *args[1:], **kwargs)
            self.has_skipped = True
            return empty.new_zeros(len(args[0]), *empty.shape[1:])
        result = func(*args, **kwargs)
        if self.has_skipped and _reads_values(name, args, result):
            raise NeedsValues
        return result


def _reads_values(name: str, args: Any, result: Any) -> bool:
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(item, torch.Tensor) and item.dtype == torch.bool for item in index)
    if name in ("bool", "int", "float"):
        return not isinstance(result, torch.Tensor)
    return name in _READS_VALUES or (name == "where" and len(args) == 1)
