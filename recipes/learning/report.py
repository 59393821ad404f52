"""What a lesson can say about its result."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.held_out import UNSCORED
from growkit.recipes.learning.lesson import Scored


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


def _share(hits: torch.Tensor) -> float | None:
    return hits.double().mean().item() if len(hits) else None


def images_by_class(classifier: Classifier) -> torch.Tensor:
    return classifier.statistics.counts + classifier.held_out.labels.bincount(
        minlength=len(classifier.classes)
    )


def report_of(
    classifier: Classifier,
    scored: Scored,
    before: list[int],
    path: Path,
    skipped: dict[str, str],
    notes: list[str],
) -> LessonReport:
    """`before` is the number of images that each earlier class had."""
    names, totals = classifier.classes, images_by_class(classifier).tolist()
    is_right, is_new = scored.predicted == scored.labels, scored.was_right == UNSCORED
    classes = []
    for label, name in enumerate(names):
        own = scored.labels == label
        mistakes = Counter(scored.predicted[own & ~is_right].tolist()).most_common(1)
        added = totals[label] - (before[label] if label < len(before) else 0)
        taken_for = names[mistakes[0][0]] if mistakes else None
        classes.append(
            ClassReport(name, added, totals[label], int(own.sum()), _share(is_right[own]), taken_for)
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
        _share(is_right[is_new]),
        int((~is_new).sum()),
        _share(is_right[~is_new]),
        _share(scored.was_right[~is_new]),
        dict(sorted(skipped.items())),
        notes,
    )
