"""`learn`: from labelled images and a model to a classifier's file."""

from pathlib import Path

import torch
from growkit.recipes.errors import ConfigError, DataError, naming_lack_of_memory
from growkit.recipes.images.depth import levels_in
from growkit.recipes.images.preprocessing import MAX_SIZE, Pixels, Preprocessing
from growkit.recipes.images.reading import read_images
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.copies import NewImages
from growkit.recipes.learning.editing import regroup
from growkit.recipes.learning.extraction import fastest_machine
from growkit.recipes.learning.lesson import Position, accumulate_features, fit_head
from growkit.recipes.learning.photos import Labelled, Photos, find_photos
from growkit.recipes.learning.report import LessonReport, report_of
from growkit.recipes.learning.resuming import Unfinished
from growkit.recipes.learning.start import backbone_of, new_classifier, usual_preprocessing
from growkit.recipes.learning.storage import copy_of
from growkit.recipes.learning.variants import DEFAULT_METHOD, METHODS
from growkit.recipes.opening import Architecture, open_model
from growkit.recipes.outputs import as_private_as_model, check_output
from growkit.recipes.training.machine import device_named
from torch import nn

from growkit.options import unknown
from growkit.progress import Listener
from growkit.sources.saving import write
from growkit.store.files import PathLike, claimed


@naming_lack_of_memory()
def learn(
    folder: Labelled,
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
        folder: May also be a CSV file with the columns path and label, or a Dataset of (image, label).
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
    with claimed(out), as_private_as_model(model):
        photos = find_photos(folder)
        start, preprocessing, notes = _open_start(model, architecture, method, image_size)
        earlier = start if isinstance(start, Classifier) else None
        before = (
            dict(zip(earlier.classes, earlier.images_by_class().tolist(), strict=True)) if earlier else {}
        )
        if not earlier or preprocessing.levels == "image":
            preprocessing = preprocessing.model_copy(
                update={"levels": levels_in([p.source for p in photos.items])}
            )
        _note_similar_names(photos, list(before))
        unfinished = Unfinished(
            out, start, (method, preprocessing, seed, [photo[1:] for photo in photos.items])
        )
        example = _example(photos, preprocessing).to(place)
        if resumed := unfinished.resume(earlier.features.backbone if earlier else start):
            classifier, position = resumed
            photos.notes.append("This lesson went on from where it had been stopped")
        elif earlier:
            classifier, position, earlier.description.preprocessing = earlier, Position(), preprocessing
        else:
            method = method or DEFAULT_METHOD
            classifier, position = new_classifier(start.to(place), method, preprocessing, example, seed)
        del start, earlier

        images = NewImages(photos, classifier.to(place), position)
        machine = fastest_machine(classifier.features, example, place)
        for stage in accumulate_features(classifier, images.examples(), machine, position, seed):
            unfinished.save_now_and_then(classifier, position)
            progress(*stage)
        progress("Solving and writing", 0, 1)
        images.finish()
        _drop_empty_classes(classifier, before, photos)
        scored = fit_head(classifier)
        classifier.description.lessons += 1
        write(classifier, out, overwrite=force)
        unfinished.path.unlink(missing_ok=True)
    return report_of(classifier, *scored, before, out, photos.skipped, notes + position.notes + photos.notes)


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
    earlier.check_not_final()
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
    return copy_of(earlier) if earlier is model else earlier, earlier.preprocessing, []


def _note_similar_names(photos: Photos, known: list[str]) -> None:
    """Note the class names that differ only in case or spaces: likely a slip, but it may be meant."""
    firsts = {" ".join(name.casefold().split()): name for name in known}
    added = [name for name in photos.classes if name not in known]
    pairs = [(name, firsts.setdefault(" ".join(name.casefold().split()), name)) for name in added]
    alike = [f"{name!r} and {first!r}" for name, first in pairs if name != first]
    photos.note("These are separate classes, though they differ only in case or spaces", alike)


def _example(photos: Photos, preprocessing: Preprocessing) -> torch.Tensor:
    """Three images from across the lesson, to trace the model with."""
    images, sources = [], [photo.source for photo in photos.items]
    for begin in (0, len(sources) // 3, 2 * len(sources) // 3):
        read = (read_images([s], preprocessing, photos.skipped)[0] for s in sources[begin:] + sources[:begin])
        if (image := next(filter(len, read), None)) is None:
            raise DataError(f"there is nothing to learn: {next(iter(photos.skipped.values()))}")
        images.append(image)
    return Pixels(preprocessing)(torch.cat(images))


def _drop_empty_classes(classifier: Classifier, before: dict[str, int], photos: Photos) -> None:
    """A new class whose images were all unreadable or copies is no class."""
    counts = zip(classifier.classes, classifier.images_by_class().tolist(), strict=True)
    if empty := [name for name, count in counts if not count and name not in before]:
        photos.note("These have no new image that can be read, so they are not classes", empty)
        regroup(classifier, [None if name in empty else name for name in classifier.classes])
