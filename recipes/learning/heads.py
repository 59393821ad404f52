"""The head of each method of `learn`, solved from the statistics alone."""

from collections.abc import Callable

import torch
from growkit.recipes.learning.calibration import ABSENT

from growkit.sparse import feature_statistics
from growkit.sparse.feature_statistics import Head, Statistics

_TRACE_PROBES = 32


def solved(method: Callable[[Statistics], Head], statistics: Statistics) -> Head:
    """The method's head for the classes that have images. The others are never chosen."""
    seen = statistics.counts > 0
    centre, weight, bias = method(
        Statistics(statistics.counts[seen], statistics.means[seen], statistics.scatter)
    )
    head = Head(centre, torch.zeros_like(statistics.means), torch.full(seen.shape, ABSENT))
    head.weight[seen], head.bias[seen] = weight, bias
    return head


def variances_of(statistics: Statistics) -> torch.Tensor:
    """Each feature's variance within a class, never so small that noise could pass for a signal."""
    counts, means, scatter = statistics.counts, statistics.means, statistics.scatter
    squares = scatter if scatter.ndim == 1 else scatter.diagonal()
    # The spread of the classes counts as one more image, which is all there is with one image a class.
    variances = (squares + means.var(0, correction=0)) / (counts.sum() - len(counts) + 1)
    variances += 1e-4 * means.square().mean(0)
    alive = variances[variances > 0]
    return variances + 0.05 * (alive.median() if len(alive) else 1)


def nearest_mean(statistics: Statistics) -> Head:
    """The nearest class mean, with each feature in units of its standard deviation."""
    return feature_statistics.lda(statistics.means, lambda rows: rows / variances_of(statistics))


def discriminant(statistics: Statistics) -> Head:
    """LDA with equal priors. The fewer the images, the more the covariance and the class means shrink."""
    counts, means = statistics.counts, statistics.means
    width, freedom = means.shape[1], max(counts.sum().item() - len(counts), 1)
    variances = variances_of(statistics)
    # The floor keeps the factorisation safe in float32.
    shrinkage = max(width / (width + counts.sum().item()), 0.01)
    covariance = statistics.scatter * ((1 - shrinkage) / freedom)
    solve = feature_statistics.ridge(covariance, shrinkage * variances)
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
    return Head(shares @ means, directions / norms[:, None], lift / norms)


def ridge(statistics: Statistics) -> Head:
    """Ridge regression onto one-hot targets, as in RanPAC, with a penalty that suits the features' scale."""
    total = statistics.counts.sum().item()
    centre = statistics.counts.float() @ statistics.means / total
    gram, sums = statistics.moments(centre)
    scale = gram.diagonal().mean() / total + 1e-4 * centre.square().mean()
    weight = feature_statistics.ridge(gram, max(0.3 * len(gram), 0.01 * total) * scale)(sums)
    return Head(centre, weight, statistics.counts / total)
