"""Watch the calls of custom autograd functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

# Takes the function's class, its forward pass, and the arguments for that.
Run = Callable[[type, Callable[..., Any], Any, Any], Any]
# Activation checkpointing only calls the model's own code again, and an operator is traced as one call.
_UNWATCHED = ("torch.utils.checkpoint", "torch._library.autograd")


def subclasses(base: type) -> list[Any]:
    """List a class and all that derive from it."""
    found = [base]
    for kind in found:
        found += type.__subclasses__(kind)
    return found


class _Watched:
    """Stands in for a `forward`. torch alone has dozens, so each is wrapped only once it is looked up."""

    __slots__ = ("kind", "original", "run")

    def __init__(self, kind: type, run: Run) -> None:
        self.kind, self.original, self.run = kind, vars(kind)["forward"], run

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        forward = (
            self.original.__get__(None, self.kind) if hasattr(self.original, "__get__") else self.original
        )
        return wraps(forward)(lambda *args, **kwargs: self.run(self.kind, forward, args, kwargs))


@contextmanager
def watching_functions(run: Run) -> Iterator[None]:
    """Inside, `run` is called in place of the `forward` of every custom autograd function.

    Their `apply` can't be replaced: it is native code, and models keep references to it.
    """
    watched: list[Any] = [
        _Watched(kind, run)
        for kind in subclasses(torch.autograd.Function)[1:]
        if kind.__module__ not in _UNWATCHED and "forward" in vars(kind)
    ]
    try:
        for each in watched:
            each.kind.forward = each
        yield
    finally:
        for each in watched:
            each.kind.forward = each.original
