"""Tables that explain a run: what was forgotten when, which classes fail, the routes, and what is full."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from growkit.recipes.errors import RunError
from growkit.recipes.reporting.results import Result, Row

Cells = list[list[str]]


def _table(
    row: Row, corner: str, lines: Sequence[Any], columns: Sequence[Any], of: Callable[[Result], Any]
) -> Cells:
    means = np.array([of(run) for run in row.runs], dtype=float).mean(0).reshape(len(lines), len(columns))
    body = [["" if np.isnan(value) else f"{value:.3f}" for value in values] for values in means]
    return [
        [corner, *map(str, columns)],
        *([str(name), *cells] for name, cells in zip(lines, body, strict=True)),
    ]


def _tables(row: Row) -> Iterator[tuple[str, Cells]]:
    first = row.runs[0]
    numbers = range(1, len(first["accuracy"]) + 1)
    tasks = [f"{number}: {name}" for number, name in zip(numbers, first["task_names"], strict=True)]
    yield "accuracy on each task", _table(row, "After task", tasks, numbers, lambda run: run["accuracy"])
    # Runs of release 0.1 lack what follows.
    if all("class_accuracy" in run for run in row.runs):
        by_class = _table(row, "Class", first["classes"], ["Accuracy"], lambda run: run["class_accuracy"])
        yield "final accuracy by class", by_class
    if all("confusion" in run.get("router", ()) for run in row.runs):
        confusion = _table(row, "Images of task", tasks, numbers, lambda run: run["router"]["confusion"])
        yield "the task that the router picks", confusion
    if all("free" in run for run in row.runs):
        layers = list(first["free"])
        free = _table(row, "Layer", layers, ["Free"], lambda run: [run["free"].get(name) for name in layers])
        yield "free capacity at the end", free


def details(rows: Sequence[Row]) -> list[tuple[str, Cells]]:
    """Captions and tables, of means over seeds."""
    try:
        return [(f"{row.label}: {caption}", cells) for row in rows for caption, cells in _tables(row)]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunError(f"the details of a result are damaged ({error}); was it edited?") from error
