"""One table of a comparison, written for the terminal, Markdown and CSV. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from growkit.recipes.reporting.details import details
from growkit.recipes.reporting.results import Result, Row, Section
from rich.console import Console
from rich.table import Table
from rich.text import Text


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

    def cell(self, row: Row) -> str:
        if not self.applies(row):
            return ""
        # Adding zero turns a negative zero into a plain one.
        text, spread = (
            f"{round(row.mean(self.measure), self.digits) + 0.0:,.{self.digits}f}",
            row.spread(self.measure),
        )
        return text if spread is None or not self.digits else f"{text} ± {spread:.{self.digits}f}"


def _at_growth(moment: str) -> Callable[[Result], float]:
    """The change of the earlier tasks' accuracy across the first growth."""
    return lambda result: result["growth"][0][moment] - result["growth"][0]["before"]


def _task_given(result: Result) -> Any:
    """Permuted tasks all have the same classes, so there it would tell nothing."""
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


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def terminal_table(section: Section, with_details: bool = False) -> str:
    tables = [(section.title, cells(section.rows)), *(details(section.rows) if with_details else ())]
    return "\n\n".join(_plain_table(*table) for table in tables)


def _plain_table(caption: str, content: list[list[str]]) -> str:
    """As wide as it needs to be: a number that is folded or cut is a wrong number."""
    header, *lines = content
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left")
    for line in lines:
        table.add_row(*(Text(printable(cell)) for cell in line))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(table)
    return "\n".join([printable(caption), *(line.rstrip() for line in text.getvalue().splitlines())])


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", printable(text))


def markdown_table(table: Sequence[Sequence[str]]) -> str:
    header, *lines = ([markdown_text(cell) for cell in line] for line in table)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def markdown(sections: Sequence[Section], with_details: bool = False) -> str:
    parts = []
    for section in sections:
        parts.append(f"## {markdown_text(section.title)}\n\n{markdown_table(cells(section.rows))}")
        for caption, table in details(section.rows) if with_details else ():
            parts.append(f"### {markdown_text(caption)}\n\n{markdown_table(table)}")
    return "\n".join(parts)


def _csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(sections: Sequence[Section]) -> str:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(
        ["protocol", "method", "seeds", *(f"{c.key}{end}" for c in _COLUMNS for end in ("", "_sd"))]
    )
    for section in sections:
        for row in section.rows:
            pairs = [
                (row.mean(c.measure), row.spread(c.measure)) if c.applies(row) else (None, None)
                for c in _COLUMNS
            ]
            numbers = ["" if value is None else round(value, 6) for pair in pairs for value in pair]
            writer.writerow([_csv_text(section.title), _csv_text(row.label), len(row.runs), *numbers])
    return file.getvalue()
