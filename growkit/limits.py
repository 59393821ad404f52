"""Refuse at once what can't fit, and don't find out by running out of memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from growkit.errors import RequestError

MAX_METADATA_BYTES = 50_000_000
MAX_STEPS = 10_000
MAX_AMOUNT = 10_000_000
MAX_INPUT_ENTRIES = 200_000_000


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


def check_memory(needed: int) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise RequestError(
            f"the growth would take {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        )
