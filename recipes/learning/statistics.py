"""What is kept of the images: each class's count and mean, and the scatter around the means.

These add up, so the order in which images and classes arrive does not matter, and nothing is forgotten.
"""

from dataclasses import dataclass

import torch


@dataclass
class Statistics:
    counts: torch.Tensor
    means: torch.Tensor
    # The sum of the outer products of each image's distance from its class's mean, or only its diagonal.
    scatter: torch.Tensor

    @classmethod
    def empty(cls, width: int, *, diagonal: bool) -> "Statistics":
        scatter = torch.zeros(width) if diagonal else torch.zeros(width, width)
        return cls(torch.zeros(0, dtype=torch.int64), torch.zeros(0, width), scatter)

    def add_classes(self, count: int) -> None:
        self.counts = torch.cat([self.counts, self.counts.new_zeros(count)])
        self.means = torch.cat([self.means, self.means.new_zeros(count, self.means.shape[1])])

    def add(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        """Chan's update, which only ever squares centred values and so stays accurate in float32."""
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

    def plus(self, features: torch.Tensor, labels: torch.Tensor) -> "Statistics":
        both = Statistics(self.counts.clone(), self.means.clone(), self.scatter.clone())
        both.add(features, labels)
        return both
