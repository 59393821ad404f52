"""Numbers that remember where they came from.

In `x.view(B, self.heads, -1)` growth has to change an attribute; in `x.view(-1, 512)` it can change
nothing. During a trace, module attributes and tensor sizes are replaced by these subclasses, so each
size argument arrives with the expression that made it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import fx


class Attribute(NamedTuple):
    """A number stored on the model, such as `blocks.0.attn.num_heads`."""

    path: str


class AxisOf(NamedTuple):
    """The size of one axis of a tensor in the graph."""

    node: fx.Node
    axis: int


class Arithmetic(NamedTuple):
    """A size that was computed from two others."""

    apply: Callable[[Any, Any], Any]
    left: Origin
    right: Origin


Origin = Attribute | AxisOf | Arithmetic | int | float


class Guard(NamedTuple):
    """A comparison that steered the model's Python code, and must come out the same after growth."""

    compare: Callable[[Any, Any], bool]
    left: Origin
    right: Origin
    module: str


@dataclass(eq=False)
class GuardLog:
    """Collects the comparisons of traced numbers during one run, with the modules that are running."""

    guards: list[Guard] = field(default_factory=list)
    modules: list[str] = field(default_factory=lambda: [""])
    paused: bool = False
    # A size was used as a key, so some cache may now have one of these numbers in it.
    was_hashed: bool = False
    # The numbers that went through `int`, which gives a plain one.
    truncated: list[Any] = field(default_factory=list)


_log: ContextVar[GuardLog | None] = ContextVar("growkit_guard_log", default=None)

_OPPOSITE = {
    operator.eq: operator.ne,
    operator.ne: operator.eq,
    operator.lt: operator.ge,
    operator.ge: operator.lt,
    operator.gt: operator.le,
    operator.le: operator.gt,
}


@contextmanager
def logging_guards(log: GuardLog) -> Iterator[None]:
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


def _guard(compare: Callable[[Any, Any], bool], left: Origin, right: Origin) -> None:
    log = _log.get()
    if log is not None and not log.paused:
        log.guards.append(Guard(compare, left, right, log.modules[-1]))


class Traced:
    """A number that knows its `origin`. Arithmetic on it gives another, and comparisons are logged."""

    origin: Origin
    # That of the run which made it. One that an earlier run left somewhere is a mere number.
    log: GuardLog | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __int__(self) -> int:
        if (log := _log.get()) is not None and not log.paused:
            log.truncated.append(self)
        return int(plain(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)


class TracedInt(Traced, int):
    def __hash__(self) -> int:
        if (log := _log.get()) is not None and not log.paused:
            log.was_hashed = True
        return int.__hash__(self)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for number in traced_numbers(inputs):
            _guard(operator.eq, origin_of(number), plain(number))
        return getattr(function, method)(*map(plain, inputs), **options)

    def __float__(self) -> float:
        # `math.sqrt(width)` ends here, and whatever it feeds has to keep its value.
        _guard(operator.eq, origin_of(self), plain(self))
        return float(plain(self))

    def __bool__(self) -> bool:
        return self != 0


class TracedFloat(Traced, float):
    __hash__ = float.__hash__


_TRACED = (TracedInt, TracedFloat)


def traced(number: int | float, origin: Origin) -> Any:
    """Return the number as one that knows its origin."""
    result = TracedInt(number) if isinstance(number, int) else TracedFloat(number)
    result.origin, result.log = origin, _log.get()
    return result


def plain(number: Any) -> Any:
    """Return a traced number as an ordinary one, and anything else as it is."""
    return number.real if isinstance(number, _TRACED) else number


def origin_of(number: Any) -> Origin:
    """Return the expression that made a number, or the number itself if it is not traced."""
    if not isinstance(number, Traced):
        return number
    is_stale = number.log is not None and (log := _log.get()) is not None and log is not number.log
    return plain(number) if is_stale else number.origin


def traced_numbers(value: Any) -> Iterator[Traced]:
    """Yield the traced numbers anywhere in a call's arguments."""
    if isinstance(value, Traced):
        yield value
    elif isinstance(value, slice):
        yield from traced_numbers((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from traced_numbers(item)


def _arithmetic(apply: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        result = apply(plain(left), plain(right))
        return traced(result, Arithmetic(apply, origin_of(left), origin_of(right)))

    return method


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        result = compare(plain(self), plain(other))
        _guard(compare if result else _OPPOSITE[compare], origin_of(self), origin_of(other))
        return result

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _compare in _OPPOSITE:
    setattr(TracedInt, f"__{_compare.__name__}__", _comparison(_compare))
setattr(Traced, "__neg__", lambda self: 0 - self)  # noqa: B010
