"""`predict`: label image files."""

import csv
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import torch
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.images.files import images_under
from growkit.recipes.learning.engine import batch_size
from growkit.recipes.learning.folders import as_text, read_pixels
from growkit.recipes.learning.opening import Architecture
from growkit.recipes.learning.scorer import Scorer, open_scorer
from growkit.recipes.training.machine import device_named
from torch import nn

from growkit.store.files import PathLike


class Prediction(NamedTuple):
    path: str
    label: str
    score: float


def predict(
    model: PathLike | nn.Module,
    paths: PathLike | Iterable[PathLike],
    *,
    top: int = 1,
    architecture: Architecture = None,
    device: str = "auto",
) -> list[Prediction]:
    """The `top` labels of each image, best first. Folders are searched in depth.

    An unreadable image is skipped with a warning that names it.

    Args:
        model: A file that `learn` wrote, or what `growkit.load` makes of one, which then moves to `device`.
        architecture: For a file of your own class: an instance at its original size, or `module:factory`.
    """
    files = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    scorer, causes = open_scorer(model, architecture), list[str]()
    found = list(predictions(scorer, files, top, device, causes.append))
    for cause in causes:
        warnings.warn(cause, stacklevel=2)
    return found


def find_files(paths: Iterable[PathLike]) -> list[str]:
    """A file that is named is read whatever its suffix."""
    files, paths = list[str](), [Path(path) for path in paths]
    for path in paths:
        if not os.path.exists(path):
            raise DataError(f"{path} is not a file or folder")
        files += map(str, images_under(path) if path.is_dir() else [path])
    if not files:
        raise DataError(f"there are no images in {', '.join(map(str, paths)) or 'an empty list'}")
    return files


def predictions(
    scorer: Scorer,
    files: list[str],
    top: int,
    device: str,
    skip: Callable[[str], None],
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> Iterator[Prediction]:
    """In float32, so that a label depends on neither the processor nor the batch."""
    if type(top) is not int or top < 1:
        raise ConfigError(f"top must be a whole number of at least 1, not {top!r}")
    place, size, labelled = device_named(device), batch_size(scorer.preprocessing.size), 0
    scorer.to(place)
    for begin in range(0, len(files), size):
        progress("Labelling", begin, len(files))
        paths, skipped = files[begin : begin + size], dict[str, str]()
        pixels, readable = read_pixels(paths, scorer.preprocessing, skipped)
        for path in sorted(skipped):
            skip(skipped[path])
        if readable:
            with torch.no_grad():
                scores, labels = scorer(pixels.to(place)).sort(descending=True, stable=True)
            for row, index in enumerate(readable):
                for score, label in zip(scores[row, :top].tolist(), labels[row, :top].tolist(), strict=True):
                    yield Prediction(paths[index], scorer.classes[label], score)
            labelled += len(readable)
    if not labelled:
        raise DataError(f"no image can be read; the last: {skipped[files[-1]]}")


def write_csv(rows: Iterable[Prediction], file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow(Prediction._fields)
    writer.writerows((_cell(row.path), _cell(row.label), f"{row.score:.6g}") for row in rows)


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that looks like a formula. An apostrophe in front keeps it text."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + as_text(text)
