"""Linear classifiers in closed form, from the statistics alone, and the temperature that calibrates them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from growkit.recipes.learning.statistics import Statistics

# The logit of a class that has no image yet. It is finite, so that a file with infinity is a damaged one.
_ABSENT = -1e30
_TRACE_PROBES = 32


class Head(NamedTuple):
    centre: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return F.linear(features.float() - self.centre, self.weight, self.bias)

    def scaled(self, factor: float) -> "Head":
        return Head(self.centre, self.weight * factor, (self.bias * factor).clamp(min=_ABSENT))


def _variances(counts: torch.Tensor, means: torch.Tensor, scatter: torch.Tensor) -> torch.Tensor:
    """Of each feature within a class, and never so small that noise or rounding could pass for a signal."""
    squares = scatter if scatter.ndim == 1 else scatter.diagonal()
    # The spread of the classes counts as one more image, which is all there is with one image a class.
    variances = (squares + means.var(0, correction=0)) / (counts.sum() - len(counts) + 1)
    variances += 1e-4 * means.square().mean(0)
    alive = variances[variances > 0]
    return variances + 0.05 * (alive.median() if len(alive) else 1)


def _for_all_classes(
    statistics: Statistics, centre: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> Head:
    seen = statistics.counts > 0
    head = Head(centre, torch.zeros_like(statistics.means), torch.full(seen.shape, _ABSENT))
    head.weight[seen], head.bias[seen] = weight, bias
    return head


def _seen(statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
    seen = statistics.counts > 0
    return statistics.counts[seen].float(), statistics.means[seen]


def nearest_mean(statistics: Statistics) -> Head:
    """The nearest class mean, with each feature in units of its standard deviation."""
    counts, means = _seen(statistics)
    centre = means.mean(0)
    weight = (means - centre) / _variances(counts, means, statistics.scatter)
    return _for_all_classes(statistics, centre, weight, -(weight * (means - centre)).sum(1) / 2)


def discriminant(statistics: Statistics) -> Head:
    """LDA with equal priors. The fewer the images, the more the covariance and the class means shrink."""
    counts, means = _seen(statistics)
    width, freedom = means.shape[1], max(counts.sum().item() - len(counts), 1)
    variances = _variances(counts, means, statistics.scatter)
    # The floor keeps the factorisation safe in float32.
    shrinkage = max(width / (width + counts.sum().item()), 0.01)
    covariance = statistics.scatter * ((1 - shrinkage) / freedom)
    covariance.diagonal().add_(shrinkage * variances)
    factor = torch.linalg.cholesky(covariance)
    del covariance

    def solve(rows: torch.Tensor) -> torch.Tensor:
        return torch.cholesky_solve(rows.T, factor).T

    # The expected squared distance of an image from its class's mean: Hutchinson's estimate of the trace,
    # raised from the training images' value to that of new ones.
    signs = torch.randn(_TRACE_PROBES, width, generator=torch.Generator().manual_seed(0)).sign()
    probes = signs * variances.sqrt()
    fitted = max(width - shrinkage * (probes * solve(probes)).sum(1).mean().item(), 0)
    noise = fitted / (1 - shrinkage) / max(1 - fitted / freedom, 0.05) / counts
    # Noise makes the mean of a few images lie far from everything, so that its class would never be chosen.
    offsets = means - means.mean(0)
    directions = solve(offsets)
    distances = (offsets * directions).sum(1)
    signal = max((distances - noise).mean().item(), 0.1 * distances.mean().item(), 1e-12)
    trust = signal / (signal + noise)
    shares = trust / trust.sum()
    offsets, directions = (trust[:, None] * (rows - shares @ rows) for rows in (offsets, directions))
    # Scores are cosines in the whitened space, lifted by one more coordinate so that a class may lie at the
    # centre. Plain distances would give a distinct class larger logits than the rest, and spoil calibration.
    distances = (offsets * directions).sum(1)
    lift = 0.5 * distances.mean() + 1e-12
    norms = (distances + lift).sqrt()
    return _for_all_classes(statistics, shares @ means, directions / norms[:, None], lift / norms)


def ridge(statistics: Statistics) -> Head:
    """Ridge regression onto one-hot targets, as in RanPAC, with a penalty that suits the features' scale."""
    counts, means = _seen(statistics)
    centre = counts @ means / counts.sum()
    sums = (means - centre) * counts[:, None]
    gram = torch.addmm(statistics.scatter, sums.T, means - centre)
    variance = gram.diagonal().mean().item() / counts.sum().item()
    penalty = max(0.3 * len(gram), 0.01 * counts.sum().item()) * (
        variance + 1e-4 * centre.square().mean().item()
    )
    gram.diagonal().add_(penalty + 1e-12)
    weight = torch.cholesky_solve(sums.T, torch.linalg.cholesky(gram)).T
    return _for_all_classes(statistics, centre, weight, counts / counts.sum())


def inverse_temperature(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The factor on the logits that makes these labels most likely.

    As in Platt's scaling, one more image is taken to be wrong: a few right answers are not certainty.
    """
    logits = logits.double()
    truth = logits.gather(1, labels[:, None])[:, 0]
    rival = logits.scatter(1, labels[:, None], _ABSENT).amax(1)
    margin = (truth - rival).abs().mean().item()
    if not 0 < margin < -_ABSENT / 2:
        return 1.0
    target = truth.lerp(rival, 1 / (len(labels) + 2)).mean()
    low, high = math.log(1e-2 / margin), math.log(1e3 / margin)
    for _ in range(24):
        middle = (low + high) / 2
        expected = ((logits * math.exp(middle)).softmax(1) * logits).sum(1).mean()
        low, high = (low, middle) if expected > target else (middle, high)
    return math.exp(low)
