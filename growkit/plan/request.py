"""What the user asks for, checked once."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.errors import RequestError
from growkit.limits import MAX_AMOUNT
from growkit.options import INITS
from growkit.trace.example import Example, Examples

NO_EXAMPLE = Example((), {})


@dataclass(frozen=True)
class Request:
    channels: int | None = None
    ratio: float | None = None
    multiple_of: int = 1
    outputs: int = 0
    inputs: int = 0
    init: str = "preserve"
    strategy: str = "widen"
    seed: int = 0
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    # Keep a transformers model describable by its config.
    native: bool = True
    # Tensors whose old values may not be rewritten.
    protect: Sequence[str] = ()
    _: KW_ONLY
    # The rest belong to one call, and are not stored with the growth.
    example: Example | Examples = NO_EXAMPLE
    # Those of the model's earlier growths.
    earlier: Sequence[Example] = ()
    strict: bool = False
    inplace: bool = False
    # Make large tensors only while they are used, which saves memory and costs time.
    lazy: bool = False
    optimizer: Optimizer | Sequence[Optimizer] | None = None
    # For gradmax.
    batches: Sequence[Any] | None = None
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        for name in ("only", "skip", "protect"):
            value = getattr(self, name) or ()
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for name, least in (("channels", 1), ("multiple_of", 1), ("outputs", 0), ("inputs", 0), ("seed", 0)):
            if name != "channels" or self.channels is not None:
                object.__setattr__(self, name, _whole(name, getattr(self, name), least))
            if name != "seed" and (getattr(self, name) or 0) > MAX_AMOUNT:
                raise RequestError(f"{name} is past the limit of {MAX_AMOUNT:,}")
        if self.ratio is not None:
            if not isinstance(self.ratio, Real) or not 1 < self.ratio <= MAX_AMOUNT:
                raise RequestError(
                    f"ratio is the new width over the old, and must be above 1 and at most {MAX_AMOUNT:,}; "
                    f"got {self.ratio!r}"
                )
            object.__setattr__(self, "ratio", float(self.ratio))
        if self.init not in INITS:
            raise RequestError(f"unknown init {self.init!r}; choose from {', '.join(INITS)}")
        if self.channels is not None and self.ratio is not None:
            raise RequestError("give channels or ratio, not both")

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}

    @property
    def examples(self) -> Examples:
        return Examples.of(self.example)

    @property
    def has_amount(self) -> bool:
        return bool(self.widens_hidden or self.outputs or self.inputs)

    @property
    def widens_hidden(self) -> bool:
        return self.channels is not None or self.ratio is not None

    @property
    def is_exact(self) -> bool:
        return self.init != "random"

    def wanted(self, width: int) -> int:
        """The channels to add to a group of this width, before any rounding."""
        if self.ratio is not None:
            return max(1, math.ceil(round(width * (self.ratio - 1), 6)))
        return self.channels or 0


OPTIONS = tuple(field.name for field in fields(Request) if not field.kw_only)


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise RequestError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def matching(patterns: Sequence[str], layers: Iterable[str]) -> set[str]:
    """The layers that a pattern names, or that lie inside a module that it names."""
    names, found = list(layers), set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            close = get_close_matches(pattern, names, n=1)
            raise RequestError(
                f"no layer matches {pattern!r}" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        found |= matches
    return found
