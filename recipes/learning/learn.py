"""`learn`: from a folder of class folders and a model to a classifier's file."""

from collections.abc import Callable
from pathlib import Path

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import MAX_SIZE, Preprocessing
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.engine import fastest_engine
from growkit.recipes.learning.examples import Examples
from growkit.recipes.learning.folders import Photos, find_photos, read_pixels
from growkit.recipes.learning.lesson import Position, conclude, study
from growkit.recipes.learning.opening import Architecture, Pretrained, open_start, write
from growkit.recipes.learning.outputs import check_output
from growkit.recipes.learning.report import LessonReport, images_by_class, report_of
from growkit.recipes.learning.resuming import Unfinished, fingerprint
from growkit.recipes.learning.start import new_classifier
from growkit.recipes.learning.variants import DEFAULT_METHOD, METHODS
from growkit.recipes.training.machine import device_named
from torch import nn

from growkit.errors import some
from growkit.store.files import PathLike

# Told what is being done, and how much of how much is done.
Progress = Callable[[str, int, int], None]


def learn(
    folder: PathLike,
    model: PathLike | nn.Module,
    out: PathLike,
    *,
    method: str | None = None,
    image_size: int | None = None,
    architecture: Architecture = None,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    progress: Progress | None = None,
) -> LessonReport:
    """Learn the classes in `folder`, one subfolder each, and write the classifier to `out`.

    Args:
        model: A pretrained model, which is left as it is, or its file, folder, hub id, name or
            `module:factory`. Or an earlier `out`, whose classes are kept without its images.
        method: "grow", "lda", "ranpac" or "nearest-mean". The first lesson fixes it, and `image_size`.
        architecture: For a file of your own class: an instance at its original size, or `module:factory`.
        force: Replace `out` if it exists. `model` is never written over.

    Raises:
        GrowkitError: The lesson is refused, and nothing is written.
    """
    out, place, progress = Path(out), device_named(device), progress or (lambda *_: None)
    _check_settings(method, image_size, seed)
    check_output(out, ".safetensors", model, force)
    photos = find_photos(Path(folder))
    start = open_start(model, architecture)
    if isinstance(start, Classifier):
        _check_continues(start, method, image_size)
        photos.notes += _overlaps(start, photos)
        backbone, preprocessing, before = (
            start.features.backbone,
            start.preprocessing,
            images_by_class(start).tolist(),
        )
    else:
        preprocessing = start.preprocessing.model_copy(
            update={"size": image_size or start.preprocessing.size}
        )
        backbone, method, before = start.backbone, method or DEFAULT_METHOD, []
    settings = (method, preprocessing, seed, photos.classes, photos.labels, photos.keys)
    unfinished = Unfinished(out, fingerprint(start if isinstance(start, Classifier) else backbone, *settings))
    example = _example(photos, preprocessing).to(place)

    if resumed := unfinished.resume(backbone):
        classifier, position, skipped, notes = resumed
        photos.skipped |= skipped
        photos.notes.append("This lesson went on from where it had been stopped")
    elif isinstance(start, Pretrained):
        assert method is not None
        classifier, has_grown, notes = new_classifier(
            backbone.to(place), method, preprocessing, example, seed
        )
        position, notes = Position(must_adapt=has_grown), start.notes + notes
    else:
        classifier, position, notes = start, Position(), []
    del start

    examples = _examples(photos, classifier.to(place))
    engine = fastest_engine(classifier.features, example, place)
    for stage in study(classifier, examples, engine, position, seed):
        unfinished.save_now_and_then(classifier, position, photos.skipped, notes)
        progress(*stage)
    progress("Solving and writing", 0, 1)
    scored = conclude(classifier)
    write(classifier, out)
    unfinished.path.unlink(missing_ok=True)
    return report_of(classifier, scored, before, out, photos.skipped, notes + photos.notes)


def _check_settings(method: str | None, image_size: int | None, seed: int) -> None:
    if method is not None and method not in METHODS:
        raise ConfigError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if image_size is not None and not (type(image_size) is int and 1 <= image_size <= MAX_SIZE):
        raise ConfigError(f"the image size must be a whole number from 1 to {MAX_SIZE}, not {image_size!r}")
    if not (type(seed) is int and 0 <= seed < 2**32):
        raise ConfigError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}")


def _check_continues(earlier: Classifier, method: str | None, image_size: int | None) -> None:
    fixed = {
        "method": (earlier.description.method, method),
        "image size": (earlier.preprocessing.size, image_size),
    }
    for what, (stored, given) in fixed.items():
        if given not in (None, stored):
            raise ConfigError(
                f"the earlier classes were learned with the {what} {stored}, which can't change to {given} "
                "without their images; leave it out"
            )


def _overlaps(earlier: Classifier, photos: Photos) -> list[str]:
    """Likely slips, which may also be meant."""
    notes, known = [], {name.strip().casefold(): name for name in earlier.classes}
    added = [name for name in photos.classes if name not in earlier.classes]
    if alike := [
        f"{name!r} and {known[key]!r}" for name in added if (key := name.strip().casefold()) in known
    ]:
        notes.append(f"These are separate classes, though they differ only in case or spaces: {some(alike)}")
    if not set(earlier.held_out.keys.tolist()).isdisjoint(photos.keys):
        notes.append(
            "Some of these images were learned before. They count twice, and the accuracies are too high"
        )
    return notes


def _example(photos: Photos, preprocessing: Preprocessing) -> torch.Tensor:
    """Three images from across the folder, to trace the model with."""
    images = []
    for begin in (0, len(photos.paths) // 3, 2 * len(photos.paths) // 3):
        paths = photos.paths[begin:] + photos.paths[:begin]
        read = (read_pixels([path], preprocessing, photos.skipped)[0] for path in paths)
        images.append(next(pixels for pixels in read if len(pixels)))
    return preprocessing.normalize(torch.cat(images))


def _examples(photos: Photos, classifier: Classifier) -> Examples:
    def read(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        paths = [photos.paths[row] for row in rows.tolist()]
        pixels, readable = read_pixels(paths, classifier.preprocessing, photos.skipped)
        return classifier.preprocessing.normalize(pixels), rows[readable]

    labels = torch.tensor(classifier.labels_for(photos.classes))[photos.labels]
    return Examples(labels, torch.tensor(photos.keys), read)
