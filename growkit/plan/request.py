"""What the user asks for, checked once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from difflib import get_close_matches
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.limits import MAX_AMOUNT, MAX_LAYERS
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
    # The total to widen to. It becomes a ratio whose widths are rounded down.
    parameters: int | None = None
    rounds_down: bool = False
    _: KW_ONLY
    # The rest belong to one call, and are not stored with the growth.
    labels: Sequence[str] = ()
    blocks: int | None = None
    where: Sequence[str] = ("even",)
    # It continues the model's last growth, whose entries stay new.
    continues: bool = False
    example: Example | Examples = NO_EXAMPLE
    # Those of the model's earlier growths.
    earlier: Sequence[Example] = ()
    strict: bool = False
    inplace: bool = False
    # Make large tensors only while they are used, which saves memory and costs time.
    lazy: bool = False
    optimizer: Any = None
    # For gradmax.
    batches: Sequence[Any] | None = None
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        for name in ("only", "skip", "protect", "where", "labels"):
            value = getattr(self, name) or ()
            texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
            if not all(isinstance(text, str) for text in texts):
                raise RequestError(f"{name} must be a text or a list of texts; got {value!r:.60}")
            object.__setattr__(self, name, texts)
        if self.labels:
            _check_labels(self.labels, self.outputs)
            object.__setattr__(self, "outputs", len(self.labels))
        for name, least in (("channels", 1), ("multiple_of", 1), ("outputs", 0), ("inputs", 0), ("seed", 0)):
            if name != "channels" or self.channels is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))
            if name != "seed" and (getattr(self, name) or 0) > MAX_AMOUNT:
                raise RequestError(f"{name} is past the limit of {MAX_AMOUNT:,}")
        object.__setattr__(self, "where", self.where or ("even",))
        for name in ("blocks", "parameters"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, _integer(getattr(self, name)), 1))
        if (self.blocks or 0) > MAX_LAYERS:
            raise RequestError(f"blocks is past the limit of {MAX_LAYERS:,}")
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
        if self.parameters is not None and (self.channels or self.ratio):
            raise RequestError("give parameters or a width (channels or ratio), not both")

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
        return (self.channels, self.ratio, self.parameters) != (None, None, None)

    @property
    def is_exact(self) -> bool:
        return self.init not in ("random", "copy")

    def wanted(self, width: int) -> int:
        """The channels to add to a group of this width, before any rounding."""
        if self.ratio is not None:
            amount = round(width * (self.ratio - 1), 6)
            return math.floor(amount) if self.rounds_down else max(1, math.ceil(amount))
        return self.channels or 0


OPTIONS = tuple(field.name for field in fields(Request) if not field.kw_only)


def _check_labels(labels: Sequence[str], outputs: Any) -> None:
    if odd := [label for label in labels if not label.strip() or len(label.splitlines()) > 1]:
        raise RequestError(f"a label is a name on one line; got {odd[0]!r:.60}")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise RequestError(f"the label {repeated[0]!r:.60} is given twice")
    if outputs not in (0, len(labels)):
        raise RequestError(f"{len(labels)} label(s) can't name {outputs!r} outputs; leave outputs out")


def _integer(value: Any) -> Any:
    """A total is often written as 2e8."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole(name: str, value: Any, least: int) -> int:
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
