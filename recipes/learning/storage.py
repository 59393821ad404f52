"""Read a classifier from the parts of a checkpoint. Nothing in them is trusted."""

from typing import Any

import torch
from growkit.recipes.learning.classifier import KIND, VERSION, Classifier, Description, Seen
from growkit.recipes.learning.familiarity import RATES, Familiarity
from growkit.recipes.learning.features import Features
from growkit.recipes.learning.held_out import HeldOut
from growkit.recipes.learning.variants import METHODS
from torch import nn

from growkit.apply.copying import copy_with
from growkit.errors import CheckpointError, refusing
from growkit.sparse.feature_statistics import Head, Statistics
from growkit.store.metadata import Tensors


def restore(backbone: nn.Module, extras: Tensors, notes: dict[str, Any]) -> Classifier:
    with refusing(CheckpointError, "the classifier in this file is damaged"):
        if (version := notes[KIND]["version"]) > VERSION:
            raise CheckpointError(
                f"this classifier has format version {version}, and this growkit reads up to {VERSION}; "
                "upgrade growkit"
            )
        return _restore(backbone, extras, Description.model_validate(notes[KIND]))


def copy_of(classifier: Classifier) -> Classifier:
    """A copy on the CPU, which shares nothing with the classifier."""
    backbone, extras, notes = classifier.checkpoint_parts()
    extras = {key: tensor.detach().to("cpu", copy=True) for key, tensor in extras.items()}
    return restore(copy_with(backbone, {}).to("cpu", torch.float32), extras, notes)


def _restore(backbone: nn.Module, extras: Tensors, description: Description) -> Classifier:
    def take(name: str, *shape: int | None, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        tensor = extras[f"{KIND}/{name}"]
        fits = tensor.ndim == len(shape) and all(
            s in (None, t) for s, t in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype != dtype or not tensor.isfinite().all():
            raise ValueError(f"{name} has the wrong shape or type, or is not finite")
        return tensor

    variant, classes = METHODS[description.method], len(description.classes)
    if len(set(description.classes)) != classes:
        raise ValueError("a class is named twice")
    sides = [
        take(f"side/{index}", tap.side_channels, tap.channels) if tap.side_channels else torch.empty(0)
        for index, tap in enumerate(description.taps)
    ]
    projection = take("projection", None, None) if variant.projects else None
    features = Features(backbone, description.taps, description.interpolate_pos_encoding, sides, projection)
    with torch.no_grad():
        blank = torch.zeros(1, 3, *[description.preprocessing.size] * 2)
        width = features(description.preprocessing.normalize(blank).to(next(backbone.parameters()))).shape[1]

    head = Head(take("head/centre", width), take("head/weight", classes, width), take("head/bias", classes))
    classifier = Classifier(description, features, head, Statistics.empty(0), HeldOut.empty(width))
    if description.final or f"{KIND}/familiarity/weight" in extras:
        weight = take("familiarity/weight", None, width)
        centre, scale = take("familiarity/centre", width), take("familiarity/scale", width)
        counted = take("familiarity/quantiles", len(RATES)), take("familiarity/images", dtype=torch.int64)
        classifier.familiarity = Familiarity(
            centre, weight, take("familiarity/bias", len(weight)), scale, *counted
        )
    if description.final:
        return classifier

    if variant.head == "nearest_mean":
        scatter = take("scatter", width)
    else:
        scatter = _symmetric(take("scatter", width * (width + 1) // 2), width)
    counts, rows = (
        take("counts", classes, dtype=torch.int64),
        take("held_out/features", None, width, dtype=torch.bfloat16),
    )
    held_out = HeldOut(
        rows, *(take(f"held_out/{name}", len(rows), dtype=torch.int64) for name in HeldOut._fields[1:])
    )
    seen = Seen.sample(held_out)
    if description.version > 1:
        keys = take("seen/keys", None, dtype=torch.int64)
        seen = Seen(
            keys,
            take("seen/labels", len(keys), dtype=torch.int64),
            take("seen/is_sample", len(keys), dtype=torch.bool),
        )
    labels = torch.cat([held_out.labels, seen.labels])
    if (counts < 0).any() or (labels < 0).any() or (labels >= classes).any():
        raise ValueError("a count or a label is out of range")
    classifier.statistics = Statistics(counts, take("means", classes, width), scatter)
    classifier.held_out, classifier.seen, description.version = held_out, seen, 2
    return classifier


def _symmetric(triangle: torch.Tensor, width: int) -> torch.Tensor:
    matrix = triangle.new_zeros(width, width)
    for index, row in enumerate(triangle.split(list(range(width, 0, -1)))):
        matrix[index, index:] = row
    return matrix.add_(matrix.triu(1).T)
