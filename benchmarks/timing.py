"""Time several things in one run, in turns, so that the machine's drift touches all alike."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import Any


def best_times(tasks: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The shortest time of each task, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds + 1):
        for name, task in tasks.items():
            gc.collect()
            start = time.perf_counter()
            task()
            times[name].append(time.perf_counter() - start)
    return {name: min(found[1:]) for name, found in times.items()}
