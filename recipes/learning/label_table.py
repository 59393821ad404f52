"""Read a CSV file with the columns path and label, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from itertools import product
from pathlib import Path

from growkit.recipes.config.files import read_text
from growkit.recipes.errors import DataError


def read_labels(file: Path) -> list[tuple[Path, str]]:
    """Each row's path and label, which may be empty. Paths are relative to the file."""
    text = read_text(file, DataError)
    # Title rows may stand above the header, and the header tells the delimiter.
    lines = io.StringIO(text).readlines()
    for start, delimiter in product(range(min(len(lines), 50)), ",;\t|"):
        header = [cell.strip().strip('"').casefold() for cell in lines[start].split(delimiter)]
        if {"path", "label"} <= set(header):
            break
    else:
        raise DataError(f"{file} needs a header with the columns path and label")
    if header.count("path") > 1 or header.count("label") > 1:
        raise DataError(f"{file} has two columns named path, or two named label")
    reader, found = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        header = [cell.strip().casefold() for cell in next(reader)]
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header; put text with {delimiter!r} in quotes")
            row = dict(zip(header, map(_unguarded, cells), strict=False))
            if row.get("path") and (row["path"].casefold(), row.get("label", "").casefold()) != (
                "path",
                "label",
            ):
                found.append((_located(row["path"], file.parent), " ".join(row.get("label", "").split())))
    except csv.Error as error:
        raise DataError(f"can't read line {start + reader.line_num} of {file}: {error}") from error
    return found


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking text for a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", cell.strip())


def _located(text: str, folder: Path) -> Path:
    """The path, which another system may have written with backslashes or with other accents."""
    spellings = [text, *(unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return folder / next((spelling for spelling in spellings if os.path.exists(folder / spelling)), text)
