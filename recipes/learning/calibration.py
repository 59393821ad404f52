"""Turn a head's logits into probabilities that hold on new images, with every class as likely as another."""

import math
from typing import NamedTuple

import torch

# The logit of a class that has no image yet. It is finite, so that a file with infinity is a damaged one.
ABSENT = -1e30
# benchmarks/photo_calibration.py compares these with a plain temperature.
_OFFSETS, _POWERS = (0.0, 0.125, 0.25, 0.375, 0.5), (0.0, 0.5, 1.0)
# Among fewer classes, the spread of an image's logits is its confidence and must not be divided out.
_LEAST_CLASSES = 10


class Calibration(NamedTuple):
    """The logits become `evened(factor * logits - offset * log(the class's images), power, spread)`."""

    factor: float
    offset: float = 0.0
    power: float = 0.0
    spread: float = 1.0


def balanced_weights(labels: torch.Tensor) -> torch.Tensor:
    """Weights that sum to 1, with the same share for each class."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.sum()


def _spreads(logits: torch.Tensor) -> torch.Tensor:
    """The standard deviation of each image's logits, over the classes that have images."""
    present = (logits > ABSENT / 1e10).to(logits.dtype)
    mean = (logits * present).sum(1, keepdim=True) / present.sum(1, keepdim=True)
    return (
        ((logits - mean) * present).square().sum(1, keepdim=True) / present.sum(1, keepdim=True) + 1e-12
    ).sqrt()


def evened(logits: torch.Tensor, power: float, spread: float) -> torch.Tensor:
    """Scale each image's logits towards the usual spread. Strong features widen them, right or wrong."""
    return logits * (spread / _spreads(logits)).clamp(0.2, 5.0) ** power if power else logits


def inverse_temperature(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The factor on the logits that makes these labels most likely.

    As in Platt's scaling, one more image is taken to be wrong: a few right answers are not certainty.
    """
    logits, weights = logits.double(), balanced_weights(labels)
    truth = logits.gather(1, labels[:, None])[:, 0]
    rival = logits.scatter(1, labels[:, None], ABSENT).amax(1)
    margin = (truth - rival).abs().mean().item()
    if not 0 < margin < -ABSENT / 1e10:
        return 1.0
    target = truth.lerp(rival, 1 / (len(labels) + 2)) @ weights
    low, high = math.log(1e-2 / margin), math.log(1e3 / margin)
    for _ in range(20):
        middle = (low + high) / 2
        expected = ((logits * math.exp(middle)).softmax(1) * logits).sum(1) @ weights
        low, high = (low, middle) if expected > target else (middle, high)
    return math.exp(low)


def log_counts(counts: torch.Tensor) -> torch.Tensor:
    """The logarithm of each class's images, relative to the largest class."""
    return (counts.clamp(min=1) / counts.max()).log()


def calibrate(logits: torch.Tensor, labels: torch.Tensor, counts: torch.Tensor) -> Calibration:
    """Fit on held-out images. The head of few images undersells their class, which the offset makes up."""

    def best(candidates: dict[float, torch.Tensor]) -> tuple[float, float]:
        """The key and the factor of the likeliest logits. Any but the first must be clearly better."""
        fits = []
        for key, tried in candidates.items():
            factor = inverse_temperature(tried, labels)
            losses = torch.nn.functional.cross_entropy(tried.double() * factor, labels, reduction="none")
            fits.append((float(losses @ balanced_weights(labels)) + bool(key) / len(labels), key, factor))
        return min(fits)[1:]

    first = inverse_temperature(logits, labels)
    offset, _ = best({offset: logits * first - offset * log_counts(counts) for offset in _OFFSETS})
    shifted = logits * first - offset * log_counts(counts)
    spread, powers = (
        float(_spreads(shifted).mean()),
        _POWERS if (counts > 0).sum() >= _LEAST_CLASSES else (0.0,),
    )
    power, factor = best({power: evened(shifted, power, spread) for power in powers})
    return Calibration(first * factor, offset * factor, power, spread * factor)
