"""The tables of a report: the comparison of methods, and the details that explain a run."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from growkit.recipes.errors import RunError
from growkit.recipes.reporting.results import Result, Row, Section
from growkit.recipes.tables import Cells, csv_table, markdown_text, printable, table

from growkit.errors import refusing


class Column(NamedTuple):
    title: str
    key: str
    measure: Callable[[Result], float]
    digits: int = 3

    def applies(self, row: Row) -> bool:
        try:
            return None not in row.values(self.measure)
        except (LookupError, TypeError):
            return False

    def figures(self, row: Row) -> tuple[float | None, float | None]:
        """The mean and the standard deviation over seeds, as far as the row has them."""
        return (row.mean(self.measure), row.spread(self.measure)) if self.applies(row) else (None, None)

    def cell(self, row: Row) -> str:
        mean, spread = self.figures(row)
        text = "" if mean is None else f"{mean:z,.{self.digits}f}"
        return text if spread is None or not self.digits else f"{text} ± {spread:.{self.digits}f}"


def _at_growth(moment: str) -> Callable[[Result], float]:
    """The change of the earlier tasks' accuracy across the first growth."""
    return lambda result: result["growth"][0][moment] - result["growth"][0]["before"]


def _task_given(result: Result) -> Any:
    """The accuracy when the task is known; None for permuted tasks, which all have the same classes."""
    return None if result["config"]["scenario"].startswith("permuted") else result["task_incremental"]["aac"]


AAC = Column("AAC", "aac", itemgetter("aac"))
BWT = Column("BWT", "bwt", itemgetter("bwt"))
AT_GROWTH = Column("At growth", "change_at_growth", _at_growth("after"))
_COLUMNS = (
    AAC,
    BWT,
    Column("FWT", "fwt", itemgetter("fwt")),
    Column("Just learned", "just_learned", itemgetter("just_learned")),
    Column("Used params", "params", itemgetter("params"), 0),
    AT_GROWTH,
    Column("After warm-up", "change_after_warmup", _at_growth("after_warmup")),
    Column("AAC, BN eval", "aac_batchnorm_eval", lambda result: result["batchnorm"]["eval"]["aac"]),
    Column("AAC, BN batch", "aac_batchnorm_batch", lambda result: result["batchnorm"]["batch"]["aac"]),
    Column("Router alone", "router_alone_aac", lambda result: result["router"]["alone_aac"]),
    Column("Task given", "task_incremental_aac", _task_given),
    Column("Stored images", "stored_images", itemgetter("stored_images"), 0),
)


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header, then a line for each row."""
    columns = [column for column in _COLUMNS if any(map(column.applies, rows))]
    lines = [[row.label, str(len(row.runs)), *(column.cell(row) for column in columns)] for row in rows]
    return [["Method", "Seeds", *(column.title for column in columns)], *lines]


def _means(row: Row, header: list[Any], lines: Sequence[str], of: Callable[[Result], Any]) -> Cells:
    means = np.array([of(run) for run in row.runs], dtype=float).mean(0).reshape(len(lines), len(header) - 1)
    body = (["" if np.isnan(value) else f"{value:.3f}" for value in values] for values in means)
    return [list(map(str, header)), *([str(name), *line] for name, line in zip(lines, body, strict=True))]


def _details(row: Row) -> Iterator[tuple[str, Cells]]:
    first, numbers = row.runs[0], range(1, len(row.runs[0]["accuracy"]) + 1)
    tasks = [f"{number}: {name}" for number, name in zip(numbers, first["task_names"], strict=True)]
    yield "accuracy on each task", _means(row, ["After task", *numbers], tasks, itemgetter("accuracy"))
    # Runs of release 0.1 lack what follows.
    if all("class_accuracy" in run for run in row.runs):
        by_class = _means(row, ["Class", "Accuracy"], first["classes"], itemgetter("class_accuracy"))
        yield "final accuracy by class", by_class
    if all("confusion" in run.get("router", ()) for run in row.runs):
        routes = _means(row, ["Images of task", *numbers], tasks, lambda run: run["router"]["confusion"])
        yield "the task that the router picks", routes
    if all("free" in run for run in row.runs):
        layers = list(first["free"])
        free = _means(row, ["Layer", "Free"], layers, lambda run: list(map(run["free"].get, layers)))
        yield "free capacity at the end", free


def captioned(section: Section, with_details: bool) -> list[tuple[str, Cells]]:
    """The section's comparison, and then each row's details as means over its seeds."""
    with refusing(RunError, "the details of a result are damaged"):
        rows = section.rows if with_details else []
        details = [(f"{row.label}: {caption}", found) for row in rows for caption, found in _details(row)]
    return [(section.title, cells(section.rows)), *details]


def as_text(sections: Sequence[Section], with_details: bool = False) -> str:
    tables = (pair for section in sections for pair in captioned(section, with_details))
    return "".join(f"{printable(caption)}\n{table(found)}\n" for caption, found in tables)


def as_markdown(sections: Sequence[Section], with_details: bool) -> str:
    return "\n".join(
        f"{'###' if index else '##'} {markdown_text(caption)}\n\n{table(found, markdown=True)}"
        for section in sections
        for index, (caption, found) in enumerate(captioned(section, with_details))
    )


def as_csv(sections: Sequence[Section], _: bool) -> str:
    lines: list[list[Any]] = [["protocol", "method", "seeds"]]
    lines[0] += [f"{column.key}{end}" for column in _COLUMNS for end in ("", "_sd")]
    for section in sections:
        for row in section.rows:
            numbers = [value and round(value, 6) for column in _COLUMNS for value in column.figures(row)]
            lines.append([section.title, row.label, len(row.runs), *numbers])
    return csv_table(lines)
