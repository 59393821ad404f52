"""`predict`: label images."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from growkit.recipes.errors import ConfigError, DataError, naming_lack_of_memory
from growkit.recipes.images.files import images_under
from growkit.recipes.images.items import Source, source_of
from growkit.recipes.learning.scorer import Scorer, open_scorer
from growkit.recipes.opening import Architecture
from torch import nn

from growkit.progress import Listener
from growkit.store.files import PathLike


class Prediction(NamedTuple):
    path: str
    label: str
    score: float


@naming_lack_of_memory()
def predict(
    model: PathLike | nn.Module,
    paths: Any,
    *,
    top: int = 1,
    unknown: float | None = None,
    architecture: Architecture = None,
    device: str = "auto",
) -> list[Prediction]:
    """The `top` labels of each image, best first. Folders are searched in depth.

    An unreadable image is skipped with a warning that names it.

    Args:
        model: A file that `learn` wrote, or what `growkit.load` makes of one, which then moves to `device`.
        paths: A path, a PIL image, or a C×H×W tensor of bytes or of floats from 0 to 1; or several of them.
            The `path` of an image that is no file is its place among those.
        unknown: Give strange images one row with an empty label, and so about this share of the known ones.
        architecture: For a file of your own class: an instance at its original size, or `module:factory`.
    """
    files = find_images(paths)
    skipped: dict[str, str] = {}
    found = predictions(open_scorer(model, architecture, unknown), files, top, device, skipped)
    for cause in skipped.values():
        warnings.warn(cause, stacklevel=2)
    return found


def find_images(given: Any) -> list[Source]:
    """The images in these folders, these files whatever their suffix, and these images in memory."""
    is_one = isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) in (2, 3)
    sources, found = (
        [source_of(thing, str(n)) for n, thing in enumerate([given] if is_one else given)],
        list[Source](),
    )
    for source in sources:
        if isinstance(source, Path) and not os.path.exists(source):
            raise DataError(f"{source} is not a file or folder")
        found += images_under(source) if isinstance(source, Path) and source.is_dir() else [source]
    if not found:
        raise DataError(f"there are no images in {', '.join(map(str, sources)) or 'an empty list'}")
    return found


@naming_lack_of_memory()
def predictions(
    scorer: Scorer,
    sources: list[Source],
    top: int,
    device: str,
    skipped: dict[str, str],
    progress: Listener = lambda *_: None,
) -> list[Prediction]:
    if type(top) is not int or top < 1:
        raise ConfigError(f"top must be a whole number of at least 1, not {top!r}")
    found = []
    for index, _, scores, is_known in scorer.read_and_judge(sources, device, skipped, progress):
        for label in scores.argsort(descending=True, stable=True)[: top if is_known else 1].tolist():
            found.append(
                Prediction(str(sources[index]), scorer.classes[label] * is_known, scores[label].item())
            )
    return found
