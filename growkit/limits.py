"""Refuse at once what can't fit, and don't find out by running out of memory."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from growkit.errors import RequestError

MAX_METADATA_BYTES = 50_000_000
MAX_STEPS = 10_000
MAX_LAYERS = 10_000
MAX_EXPERTS = 1024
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


def free_memory() -> int:
    """The least of what the machine, the process's limits and its control groups leave."""
    process, found = psutil.Process(), [psutil.virtual_memory().available]
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, getattr(used, "data", 0))):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                found.append(limit - size)
    return max(0, min([*found, *_left_in_cgroups()]))


def _left_in_cgroups(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    for line in own.read_text().splitlines() if os.access(own, os.R_OK) else ():
        _, controllers, place = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        for group in (Path(place), *Path(place).parents):
            folder = root / controllers / group.relative_to("/")
            # A group without a limit says "max", and one outside a container is not there.
            with suppress(OSError, ValueError):
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (f"{'total_' * bool(controllers)}{age}_file" for age in ("active", "inactive"))
                yield limit - used + sum(int(counts.get(key, 0)) for key in cached)


def check_memory(needed: int) -> None:
    if needed > (free := free_memory()):
        raise RequestError(
            f"the growth would take {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free; "
            "grow by less, or pass inplace=True"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a failed allocation."""
    if isinstance(error, RuntimeError) and re.search("allocate memory|out of memory|bad_alloc", str(error)):
        return True
    return error is not None and (isinstance(error, MemoryError) or is_out_of_memory(error.__cause__))


@contextmanager
def refusing_if_out_of_memory(advice: str = "use a smaller example, or grow by less") -> Iterator[None]:
    """Say that the memory ran out, whatever the failed step would have blamed."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RequestError(f"the memory ran out, with {free_memory() / 1e9:.1f} GB free; {advice}") from error
