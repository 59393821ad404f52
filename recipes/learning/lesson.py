"""One lesson: adapt if it is the first, add the images to the statistics, then solve, score and calibrate."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from growkit.recipes.errors import DivergedError
from growkit.recipes.learning import calibration, heads, held_out
from growkit.recipes.learning.adaptation import Adaptation
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.extraction import Examples, extract
from growkit.recipes.learning.variants import METHODS
from growkit.recipes.training.machine import Machine

from growkit.errors import refusing
from growkit.sparse.feature_statistics import Head
from growkit.store.metadata import Tensors

# Images between two updates of the statistics.
_CHUNK = 128


@dataclass
class Position:
    """How far a lesson has come."""

    must_adapt: bool = False
    adaptation: Tensors = field(default_factory=dict)
    images: int = 0
    # By the hash of its pixels, the row of each image that was read; and by its row, the class of each copy.
    first_rows: dict[str, int] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def accumulate_features(
    classifier: Classifier, examples: Examples, machine: Machine, position: Position, seed: int
) -> Iterator[tuple[str, int, int]]:
    """Add the images' features to the classifier, after training its new channels if it has any.

    Yields what it is doing, and how much of how much is done, whenever the lesson could be stored.
    """
    is_held = held_out.choose(examples.labels, examples.keys, len(classifier.classes))
    if position.must_adapt:
        adaptation = Adaptation(classifier, machine, seed, position.adaptation)
        for step, steps in adaptation.run(examples, (~is_held).nonzero()[:, 0]):
            yield "Training the new channels", step, steps
        position.must_adapt, position.adaptation = False, {}
    total = len(examples.labels)
    yield "Reading images", position.images, total
    while position.images < total:
        end = min(position.images + _CHUNK, total)
        rows = torch.arange(position.images, end)
        features, rows = extract(classifier.features, examples, rows, classifier.preprocessing, machine)
        if len(rows):
            if not features.isfinite().all():
                raise DivergedError("the model gives NaN or infinite features for some of these images")
            labels, held = examples.labels[rows], is_held[rows]
            classifier.statistics.add(features[~held], labels[~held])
            classifier.held_out = classifier.held_out.plus(
                features[held], labels[held], examples.keys[rows][held]
            )
        position.images = end
        yield "Reading images", end, total


def fit_head(classifier: Classifier) -> tuple[held_out.HeldOut, torch.Tensor]:
    """Solve the head, and score and calibrate it on the held-out images, which it then learns from too.

    Returns those images as they were before, and their labels under a head that has seen none of them.
    """
    statistics, held, description = classifier.statistics, classifier.held_out, classifier.description
    solve = partial(heads.solved, getattr(heads, METHODS[description.method].head))
    # A class whose other images were unreadable has nothing to be scored by.
    held = _keep(classifier, statistics.counts[held.labels] > 0)
    with refusing(DivergedError, "the statistics give no classifier"):
        logits = solve(statistics)(held.features)
        head = solve(statistics.with_classes(0).add(held.features, held.labels))
    seen = (statistics.counts > 0).nonzero()[:, 0]
    description.calibrated = len(held.labels) > 0 and len(seen) > 1
    if description.calibrated:
        fitted = calibration.calibrate(logits, held.labels, statistics.counts)
    else:
        fitted = calibration.Calibration(calibration.inverse_temperature(head(statistics.means[seen]), seen))
    bias = head.bias * fitted.factor - fitted.offset * calibration.log_counts(classifier.images_by_class())
    classifier.set_head(Head(head.centre, head.weight * fitted.factor, bias.clamp(min=calibration.ABSENT)))
    description.power, description.spread, classifier.familiarity = fitted.power, fitted.spread, None
    logits = logits * fitted.factor - fitted.offset * calibration.log_counts(statistics.counts)
    predicted = logits.argmax(1)
    classifier.held_out = held._replace(was_right=(predicted == held.labels).long())
    _keep(classifier, held_out.ranks(held.labels, held.keys) < held_out.quota(len(classifier.classes)))
    return held, predicted


def _keep(classifier: Classifier, kept: torch.Tensor) -> held_out.HeldOut:
    """Keep these held-out images, and move the others into the statistics."""
    if not kept.all():
        released = classifier.held_out.rows(~kept)
        classifier.statistics.add(released.features, released.labels)
        classifier.held_out = classifier.held_out.rows(kept)
    return classifier.held_out
