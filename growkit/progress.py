"""Say what long work is doing, to whoever listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Takes what is being done, how much of it is done, and how much there is: 1 if that can't be told.
Listener = Callable[[str, float, int], None]
_listener: ContextVar[Listener | None] = ContextVar("growkit_progress", default=None)


def announce(doing: str, done: float = 0, total: int = 1) -> None:
    if listener := _listener.get():
        listener(doing, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
