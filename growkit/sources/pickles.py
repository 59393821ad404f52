"""Read a file of `torch.save` without running code, in a form that can be saved again."""

import argparse
import datetime
import pathlib
import warnings
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch

# What training scripts save beside the weights, by the name that it has in a pickle.
_PASSED_ON: dict[str, Any] = {
    **{
        f"numpy.{core}.multiarray.{maker.__name__}": maker
        for core in ("core", "_core")
        for maker in (np.float32().__reduce__()[0], np.empty(0).__reduce__()[0])
        if callable(maker)
    },
    **{f"numpy.{kind.__name__}": kind for kind in (np.dtype, np.ndarray)},
    **{f"datetime.{kind.__name__}": kind for kind in (datetime.datetime, datetime.date, datetime.timedelta)},
    **{
        f"{home}.{kind.__name__}": kind
        for home in ("pathlib", "pathlib._local")
        for kind in (pathlib.PosixPath, pathlib.WindowsPath)
    },
}


class _Unopened:
    """Stands in for a value that is no weight. Its maker is named again in a new file, and never called."""

    maker: ClassVar[Any]

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (value.maker if value in _STAND_INS else value for value in self.arguments)
        return type(self).maker, tuple(arguments), self.state


_STAND_INS = [type(name, (_Unopened,), {"maker": staticmethod(maker)}) for name, maker in _PASSED_ON.items()]


def unpickle(path: pathlib.Path | BinaryIO) -> Any:
    allowed: list[Any] = [argparse.Namespace, *((kind, kind.__name__) for kind in _STAND_INS)]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def save_pickle(content: Any, path: pathlib.Path) -> None:
    """`torch.save`, except that a full disk raises its OSError.

    torch would hide that behind an error of its own.
    """
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
