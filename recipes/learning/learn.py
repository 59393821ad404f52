"""`learn`: from a folder of class folders and a model to a classifier's file."""

from pathlib import Path

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import MAX_SIZE, Pixels, Preprocessing
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.extraction import Examples, fastest_machine
from growkit.recipes.learning.folders import Photos, find_photos
from growkit.recipes.learning.lesson import Position, accumulate_features, fit_head
from growkit.recipes.learning.report import LessonReport, images_by_class, report_of
from growkit.recipes.learning.resuming import Unfinished
from growkit.recipes.learning.start import backbone_of, new_classifier, usual_preprocessing
from growkit.recipes.learning.storage import restore
from growkit.recipes.learning.variants import DEFAULT_METHOD, METHODS
from growkit.recipes.opening import Architecture, open_model
from growkit.recipes.outputs import check_output
from growkit.recipes.training.machine import device_named
from torch import nn

from growkit.errors import some
from growkit.options import unknown
from growkit.progress import Listener
from growkit.sources.saving import write
from growkit.store.files import PathLike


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
    progress: Listener | None = None,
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
    start, preprocessing, notes = _open_start(model, architecture, method, image_size)
    earlier = start if isinstance(start, Classifier) else None
    before = images_by_class(earlier).tolist() if earlier else []
    photos.notes += _overlaps(earlier, photos) if earlier else []
    settings = (method, preprocessing, seed, photos.classes, photos.labels, photos.keys)
    unfinished, example = Unfinished(out, start, settings), _example(photos, preprocessing).to(place)
    if resumed := unfinished.resume(earlier.features.backbone if earlier else start):
        classifier, position = resumed
        photos.notes.append("This lesson went on from where it had been stopped")
    elif earlier:
        classifier, position = earlier, Position()
    else:
        classifier, position = new_classifier(
            start.to(place), method or DEFAULT_METHOD, preprocessing, example, seed
        )
    del start, earlier
    position.skipped = photos.skipped = photos.skipped | position.skipped

    examples = _examples(photos, classifier.to(place))
    machine = fastest_machine(classifier.features, example, place)
    for stage in accumulate_features(classifier, examples, machine, position, seed):
        unfinished.save_now_and_then(classifier, position)
        progress(*stage)
    progress("Solving and writing", 0, 1)
    scored = fit_head(classifier)
    write(classifier, out)
    unfinished.path.unlink(missing_ok=True)
    return report_of(classifier, scored, before, out, photos.skipped, notes + position.notes + photos.notes)


def _check_settings(method: str | None, image_size: int | None, seed: int) -> None:
    if method is not None and method not in METHODS:
        raise ConfigError(unknown("method", method, METHODS))
    if image_size is not None and not (type(image_size) is int and 1 <= image_size <= MAX_SIZE):
        raise ConfigError(f"the image size must be a whole number from 1 to {MAX_SIZE}, not {image_size!r}")
    if not (type(seed) is int and 0 <= seed < 2**32):
        raise ConfigError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}")


def _open_start(
    model: PathLike | nn.Module, architecture: Architecture, method: str | None, image_size: int | None
) -> tuple[nn.Module, Preprocessing, list[str]]:
    """A copy of the earlier classifier or of the pretrained backbone, with its preprocessing and notes."""
    earlier, start, kind, notes = open_model(model, architecture)
    if not isinstance(earlier, Classifier):
        if kind:
            raise ConfigError(f"{model} is a {kind} model, which only predicts")
        backbone = backbone_of(earlier)
        own = start.preprocessing or usual_preprocessing(backbone)
        notes += ["The model states no preprocessing, so it gets ImageNet's"] * (not start.preprocessing)
        notes += ["This model's features are used; the classes of its run are not kept"] * bool(start.classes)
        return backbone, own.model_copy(update={"size": image_size or own.size}), notes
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
    if earlier is model:
        backbone, extras, stored = earlier.checkpoint_parts()
        return (
            restore(
                backbone_of(backbone), {key: t.detach().cpu().clone() for key, t in extras.items()}, stored
            ),
            earlier.preprocessing,
            [],
        )
    return earlier, earlier.preprocessing, []


def _overlaps(earlier: Classifier, photos: Photos) -> list[str]:
    """Notes on likely slips, which may also be meant."""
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
        read = (read_images([path], preprocessing, photos.skipped)[0] for path in paths)
        images.append(next(pixels for pixels in read if len(pixels)))
    return Pixels(preprocessing)(torch.cat(images))


def _examples(photos: Photos, classifier: Classifier) -> Examples:
    def read(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        paths = [photos.paths[row] for row in rows.tolist()]
        images, readable = read_images(paths, classifier.preprocessing, photos.skipped)
        return images, rows[readable]

    labels = torch.tensor(classifier.labels_for(photos.classes))[photos.labels]
    return Examples(labels, torch.tensor(photos.keys), read)
