"""Tables for the terminal, Markdown and CSV. Names that users chose stay text in each."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

# The header, then the rows.
Cells = Sequence[Sequence[str]]


def as_text(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, which no table or JSON can hold."""
    return os.fsencode(name).decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Escape control characters, so that a name can't steer the terminal or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", printable(text))


def table(cells: Cells, *, markdown: bool = False) -> str:
    """Lay out a table as wide as it needs to be: a number that is folded or cut is a wrong number."""
    from rich import box, console, table, text

    header, *rows = ([text.Text((markdown_text if markdown else printable)(c)) for c in row] for row in cells)
    laid_out = table.Table(box=box.MARKDOWN if markdown else None, pad_edge=markdown)
    for title, *column in zip(header, *rows, strict=True):
        is_number = all(re.fullmatch(r"[-+\d.,%± ]*( of \d)?", cell.plain) for cell in column)
        laid_out.add_column(title, justify="right" if is_number else "left")
    for row in rows:
        laid_out.add_row(*row)
    console.Console(file=(file := io.StringIO()), width=100_000, color_system=None).print(laid_out)
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().split("\n") if line.strip())


def csv_table(rows: Iterable[Iterable[Any]]) -> str:
    """Write CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def guarded(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * bool(re.match(r"[\t\r]|\s*[=+\-@]", cell)) + as_text(cell)

    csv.writer(file := io.StringIO()).writerows(map(guarded, row) for row in rows)
    return file.getvalue()
