"""Time several things in one run, in turns, so that the machine's drift touches all alike."""

import compileall
import gc
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

GROWKIT = (sys.executable, "-m", "growkit.cli")
# A process starts with its parent's peak, so a small one stands between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_gb: float
    # The sizes of the safetensors files that it wrote.
    written_gb: list[float]

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s ({self.processor_seconds:.1f} s of processor), peak {self.peak_gb:.2f} GB"
        )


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


def best_costs(commands: Mapping[str, Sequence[object]], folder: Path, rounds: int = 3) -> dict[str, Cost]:
    """The cost of each command's quickest run in `folder`. What it writes to `new` there is removed."""
    for package in ("growkit", "cli", "recipes"):
        # An installed package has its bytecode, and a checkout may not.
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * rounds:
        start = time.perf_counter()
        usage = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *map(str, command)], cwd=folder)
        seconds, sizes = (
            time.perf_counter() - start,
            [f.stat().st_size / 1e9 for f in folder.glob("new/*.safetensors")],
        )
        costs[name].append(Cost(seconds, *map(float, usage.split()), sizes))
        shutil.rmtree(folder / "new", ignore_errors=True)
    return {name: min(found) for name, found in costs.items()}
