"""What a lesson can say about its result."""

from dataclasses import dataclass
from pathlib import Path

import torch
from growkit.recipes.learning import measures
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.held_out import UNSCORED, HeldOut


@dataclass(frozen=True)
class ClassReport:
    name: str
    # In this lesson, and in all lessons.
    images: int
    total_images: int
    # The held-out images of all lessons, and the share of them that is labelled right.
    held_out: int
    accuracy: float | None
    # The class that its mistakes most often go to.
    taken_for: str | None


@dataclass(frozen=True)
class LessonReport:
    path: Path
    method: str
    lesson: int
    classes: list[ClassReport]
    # On this lesson's held-out images, among all classes.
    held_out: int
    accuracy: float | None
    # On the held-out images of earlier lessons: now, and as the earlier file scored them.
    earlier_held_out: int
    earlier_accuracy: float | None
    earlier_accuracy_before: float | None
    # From the path of each unreadable image to the cause.
    skipped: dict[str, str]
    notes: list[str]
    # The mean accuracy of the classes that have held-out images, in all lessons, and its 95% interval.
    balanced_accuracy: float | None
    interval: tuple[float, float] | None


def report_of(
    classifier: Classifier,
    scored: HeldOut,
    predicted: torch.Tensor,
    before: dict[str, int],
    path: Path,
    skipped: dict[str, str],
    notes: list[str],
) -> LessonReport:
    """Sum the lesson up. `before` is the number of images that each earlier class had."""
    names, totals = classifier.classes, classifier.images_by_class().tolist()
    is_right, is_new = predicted == scored.labels, scored.was_right == UNSCORED
    scores = measures.by_class(scored.labels, predicted, names)
    classes = [
        ClassReport(name, total - before.get(name, 0), total, *score)
        for name, total, score in zip(names, totals, scores, strict=True)
    ]
    balanced = (
        measures.balanced_accuracy(scored.labels, predicted) if len(scored.labels) > 1 else (None, None)
    )
    if len(names) == 1:
        notes = [*notes, "There is one class so far, so every image gets that label"]
    elif not classifier.description.calibrated:
        notes = [*notes, "No image could be held out, so the scores are not calibrated"]
    return LessonReport(
        path,
        classifier.description.method,
        classifier.description.lessons,
        classes,
        int(is_new.sum()),
        measures.share(is_right[is_new]),
        int((~is_new).sum()),
        measures.share(is_right[~is_new]),
        measures.share(scored.was_right[~is_new]),
        dict(sorted(skipped.items())),
        notes,
        *balanced,
    )
