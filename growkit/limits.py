"""Refuse at once what can't fit, and don't find out by running out of memory."""

import gc
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch

from growkit.errors import RequestError
from growkit.plan.steps import Widen
from growkit.trace.deferred import Deferred

MAX_METADATA_BYTES = 50_000_000
MAX_STEPS = 10_000
MAX_AMOUNT = 10_000_000
MAX_INPUT_ENTRIES = 200_000_000


def check_memory(tensors: Mapping[str, torch.Tensor], step: Widen) -> None:
    sizes = [0]
    for name, growth in step.tensors.items():
        old = tensors[name]
        # A deferred tensor replaces the old one at once, so only its gain counts.
        replaced = old.numel() if isinstance(old, Deferred) else 0
        sizes.append(
            0 if old.is_cuda else (math.prod(growth.new_shape(tuple(old.shape))) - replaced) * old.itemsize
        )
    needed = sum(sizes)
    available = psutil.virtual_memory().available
    if needed > available:
        raise RequestError(
            f"the growth would take {needed / 1e9:,.1f} GB of memory, and {available / 1e9:.1f} GB is free"
        )


@contextmanager
def without_collector() -> Iterator[None]:
    """An analysis makes many objects and frees few. Collections over them would make its time quadratic."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
