"""How well labels were predicted: by class, with every class alike, and how far the scores can be trusted."""

import math
from collections import Counter

import torch
from growkit.recipes.learning.calibration import balanced_weights

# For 95% of a normal distribution.
_Z = 1.96


def share(hits: torch.Tensor) -> float | None:
    return hits.double().mean().item() if len(hits) else None


def confusions(labels: torch.Tensor, predicted: torch.Tensor) -> list[tuple[int, int, int]]:
    """Each class, one that it was taken for, and how often; the commonest first."""
    pairs = Counter(
        pair for pair in zip(labels.tolist(), predicted.tolist(), strict=True) if pair[0] != pair[1]
    )
    return [(label, other, count) for (label, other), count in pairs.most_common()]


def by_class(
    labels: torch.Tensor, predicted: torch.Tensor, names: list[str]
) -> list[tuple[int, float | None, str | None]]:
    """For each class: its images, the share of them that is right, and what it is most often taken for."""
    mistakes = {label: names[other] for label, other, _ in reversed(confusions(labels, predicted))}
    counts, right = (
        part.bincount(minlength=len(names)).tolist() for part in (labels, labels[labels == predicted])
    )
    return [(count, right[n] / count if count else None, mistakes.get(n)) for n, count in enumerate(counts)]


def balanced_accuracy(labels: torch.Tensor, predicted: torch.Tensor) -> tuple[float, tuple[float, float]]:
    """The mean of the classes' accuracies, and Wilson's 95% interval for the weighted images."""
    weights = balanced_weights(labels)
    mean, count = min(float(weights[labels == predicted].sum()), 1), 1 / float(weights.square().sum())
    reach = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / count) ** 2 / 4)
    low, high = ((mean + _Z**2 / (2 * count) + sign * reach) / (1 + _Z**2 / count) for sign in (-1, 1))
    return mean, (max(low, 0), min(high, 1))


def reliability(scores: torch.Tensor, is_right: torch.Tensor) -> list[dict[str, float]]:
    """The images, their mean score and their accuracy in each tenth of the scores that has any."""
    bins = (scores * 10).long().clamp(max=9)
    masks = (bins == number for number in bins.unique())
    return [
        {
            "images": int(own.sum()),
            "score": float(scores[own].mean()),
            "accuracy": float(is_right[own].float().mean()),
        }
        for own in masks
    ]


def calibration_error(bins: list[dict[str, float]]) -> float:
    """The expected calibration error: the mean distance of a bin's score from its accuracy."""
    return sum(b["images"] * abs(b["score"] - b["accuracy"]) for b in bins) / sum(b["images"] for b in bins)
