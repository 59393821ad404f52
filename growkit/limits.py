"""Refuse at once what can't fit, and don't find out by running out of memory."""

import gc
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch

from growkit.errors import RequestError
from growkit.plan.steps import Widen

MAX_METADATA_BYTES = 50_000_000
MAX_STEPS = 10_000
MAX_AMOUNT = 10_000_000
MAX_INPUT_ENTRIES = 200_000_000


def check_memory(tensors: Mapping[str, torch.Tensor], step: Widen) -> None:
    on_host = [(tensors[name], growth) for name, growth in step.tensors.items() if not tensors[name].is_cuda]
    needed = sum(math.prod(growth.new_shape(tuple(t.shape))) * t.itemsize for t, growth in on_host)
    available = psutil.virtual_memory().available
    if needed > available:
        raise RequestError(
            f"the grown weights would take {needed / 1e9:,.1f} GB, and {available / 1e9:.1f} GB of memory is free"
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
