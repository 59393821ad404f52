"""Each class's count and mean of features, their scatter, and the linear classifiers that these give.

The sums add up, so the order in which samples and classes arrive does not matter, and none is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

# Multiplies rows by the inverse of a matrix.
Solve = Callable[[torch.Tensor], torch.Tensor]


class Head(NamedTuple):
    """A linear classifier on centred features. Uncentred scores share a large part that float32 rounds."""

    centre: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(features.float() - self.centre, self.weight, self.bias)


@dataclass
class Statistics:
    counts: torch.Tensor
    means: torch.Tensor
    # The sum of the outer products of each sample's distance from its class's mean, or only its diagonal.
    scatter: torch.Tensor

    @classmethod
    def empty(cls, width: int, *, diagonal: bool = False, device: torch.device | None = None) -> "Statistics":
        scatter = torch.zeros(width if diagonal else (width, width), device=device)
        return cls(scatter.new_zeros(0, dtype=torch.int64), scatter.new_zeros(0, width), scatter)

    def with_classes(self, count: int) -> "Statistics":
        """A copy with so many more classes, which have no samples yet."""
        pad = nn.functional.pad
        return Statistics(
            pad(self.counts, (0, count)), pad(self.means, (0, 0, 0, count)), self.scatter.clone()
        )

    def add(self, features: torch.Tensor, labels: torch.Tensor) -> "Statistics":
        """Add samples in place, by Chan's update: it squares only centred values, so float32 is enough."""
        classes, rows, added = labels.unique(return_inverse=True, return_counts=True)
        features, before = features.float(), self.counts[classes]
        means = features.new_zeros(len(classes), features.shape[1]).index_add_(0, rows, features)
        means /= added[:, None]
        shifts, share = means - self.means[classes], (added / (before + added))[:, None]
        spread = torch.cat([features - means[rows], shifts * (before[:, None] * share).sqrt()])
        if self.scatter.ndim == 1:
            self.scatter += spread.square().sum(0)
        else:
            self.scatter.addmm_(spread.T, spread)
        self.means[classes] += shifts * share
        self.counts[classes] += added
        return self

    def regrouped(self, targets: torch.Tensor) -> "Statistics":
        """Merge the classes that have the same entry in `targets`, and drop those with -1.

        A dropped class's share of the scatter can't be taken out, so the scatter is scaled to fewer samples.
        """
        kept = targets >= 0
        freedom, counts, means, targets = (
            (self.counts - 1).clamp(min=0),
            self.counts[kept],
            self.means[kept],
            targets[kept],
        )
        totals = counts.new_zeros(int(targets.max()) + 1).index_add_(0, targets, counts)
        shares = (counts / totals[targets].clamp(min=1))[:, None]
        merged = means.new_zeros(len(totals), means.shape[1]).index_add_(0, targets, means * shares)
        apart = (means - merged[targets]) * counts[:, None].sqrt()
        scatter = self.scatter * (freedom[kept].sum() / freedom.sum().clamp(min=1))
        return Statistics(
            totals, merged, scatter + (apart.square().sum(0) if scatter.ndim == 1 else apart.T @ apart)
        )

    def moments(self, centre: torch.Tensor | float = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The Gram matrix of all samples around `centre`, and each class's sum: what `ridge` needs."""
        sums = (self.means - centre) * self.counts[:, None]
        return torch.addmm(self.scatter, sums.T, self.means - centre), sums


def ridge(matrix: torch.Tensor, penalty: torch.Tensor | float) -> Solve:
    """Solve with `penalty` added to the diagonal of a symmetric matrix, which is changed in place."""
    if matrix.ndim == 1:
        return lambda rows: rows / (matrix + penalty)
    matrix.diagonal().add_(penalty + 1e-12)
    factor = torch.linalg.cholesky(matrix)
    return lambda rows: torch.cholesky_solve(rows.T, factor).T


def lda(means: torch.Tensor, solve: Solve) -> Head:
    """Linear discriminant analysis with equal priors. `solve` divides by the classes' shared covariance."""
    centre = means.mean(0)
    weight = solve(means - centre)
    return Head(centre, weight, -(weight * (means - centre)).sum(1) / 2)
