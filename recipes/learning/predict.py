"""`predict`: label image files."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.images.files import images_under
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning.extraction import batch_size
from growkit.recipes.learning.scorer import Scorer, open_scorer
from growkit.recipes.opening import Architecture
from growkit.recipes.training.machine import device_named
from torch import nn

from growkit.progress import Listener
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
    skipped: dict[str, str] = {}
    found = predictions(open_scorer(model, architecture), files, top, device, skipped)
    for cause in skipped.values():
        warnings.warn(cause, stacklevel=2)
    return found


def find_files(paths: Iterable[PathLike]) -> list[Path]:
    """The images in these folders, and these files whatever their suffix."""
    files, paths = list[Path](), [Path(path) for path in paths]
    for path in paths:
        if not os.path.exists(path):
            raise DataError(f"{path} is not a file or folder")
        files += images_under(path) if path.is_dir() else [path]
    if not files:
        raise DataError(f"there are no images in {', '.join(map(str, paths)) or 'an empty list'}")
    return files


@torch.no_grad()
def predictions(
    scorer: Scorer,
    files: list[Path],
    top: int,
    device: str,
    skipped: dict[str, str],
    progress: Listener = lambda *_: None,
) -> list[Prediction]:
    """Label the files, in float32, so that a label depends on neither the processor nor the batch."""
    if type(top) is not int or top < 1:
        raise ConfigError(f"top must be a whole number of at least 1, not {top!r}")
    place, size, found = device_named(device), batch_size(scorer.preprocessing.size), []
    for begin in range(0, len(files), size):
        progress("Labelling", begin, len(files))
        images, rows = read_images(files[begin : begin + size], scorer.preprocessing, skipped)
        for row, scores in zip(
            rows, scorer.to(place)(images.to(place) / 255).cpu() if rows else (), strict=True
        ):
            best = scores.argsort(descending=True, stable=True)[:top].tolist()
            found += [Prediction(str(files[begin + row]), scorer.classes[n], scores[n].item()) for n in best]
    if not found:
        raise DataError(f"no image can be read; the last: {skipped[str(files[-1])]}")
    return found
