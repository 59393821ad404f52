"""`evaluate`: score a classifier on labelled images that it has not learned."""

from typing import Any

import torch
from growkit.recipes.checksums import image_keys
from growkit.recipes.errors import DataError, naming_lack_of_memory
from growkit.recipes.learning import measures
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.photos import Labelled, find_photos
from growkit.recipes.learning.scorer import open_scorer
from growkit.recipes.opening import Architecture
from torch import nn

from growkit.errors import some
from growkit.progress import Listener
from growkit.store.files import PathLike

_CONFUSIONS = 10


@naming_lack_of_memory()
def evaluate(
    model: PathLike | nn.Module,
    data: Labelled,
    *,
    architecture: Architecture = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> dict[str, Any]:
    """Return the accuracy overall and by class, the commonest confusions, and the scores' calibration.

    Images that the file knows to have learned are left out, and so are copies and classes that it lacks.

    Args:
        data: A folder of class folders, a CSV file with the columns path and label, or a Dataset.
    """
    photos, scorer = find_photos(data, "test"), open_scorer(model, architecture)
    names, labels_of = scorer.classes, {name: label for label, name in enumerate(scorer.classes)}
    if not (items := [photo for photo in photos.items if photo.label in labels_of]):
        raise DataError(f"the model has none of the classes {some(photos.classes)}; it has {some(names)}")
    photos.note(
        "The model lacks these classes, which were left out",
        [c for c in photos.classes if c not in labels_of],
    )
    learned = scorer.model.names_by_key() if isinstance(scorer.model, Classifier) else {}
    rows, repeated = {}, []
    judged = scorer.read_and_judge(
        [p.source for p in items], device, photos.skipped, progress or (lambda *_: None)
    )
    for index, pixels, scores, _ in judged:
        photo, (key,) = items[index], image_keys(pixels[None])
        if photo.key in learned or key in learned:
            repeated.append(photo.source)
        else:
            rows[key, photo.label] = labels_of[photo.label], int(scores.argmax()), float(scores.max())
    if not rows:
        raise DataError("the model has learned all of these images, so they can't test it; give others")
    photos.note("The model has learned these images, which were left out", repeated)

    labels, predicted, scores = map(torch.tensor, zip(*rows.values(), strict=True))
    balanced, interval = measures.balanced_accuracy(labels, predicted)
    bins = measures.reliability(scores, labels == predicted)
    by_class = zip(names, measures.by_class(labels, predicted, names), strict=True)
    return {
        "images": len(labels),
        "accuracy": measures.share(labels == predicted),
        "balanced_accuracy": balanced,
        "interval": list(interval),
        "calibration_error": measures.calibration_error(bins),
        "classes": [
            {"name": name, "images": count, "accuracy": accuracy, "taken_for": other}
            for name, (count, accuracy, other) in by_class
        ],
        "confusions": [
            {"name": names[label], "taken_for": names[other], "images": count}
            for label, other, count in measures.confusions(labels, predicted)[:_CONFUSIONS]
        ],
        "reliability": bins,
        "skipped": dict(sorted(photos.skipped.items())),
        "notes": photos.notes,
    }
