"""How much an image looks like a known class, and below what it counts as unknown."""

from typing import NamedTuple

import numpy as np
import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.learning import heads
from growkit.recipes.learning.calibration import balanced_weights
from growkit.recipes.learning.held_out import HeldOut

from growkit.sparse.feature_statistics import Head, Statistics

RATES = np.linspace(0, 1, 201)


class Familiarity(NamedTuple):
    """The best logit of a discriminant, over the image's distance from the centre: nearly a cosine.

    The discriminant has seen no held-out image, so new images of the known classes score as those did.
    """

    centre: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    # One over each feature's standard deviation.
    scale: torch.Tensor
    # Of the held-out images' scores at each of RATES, with the same share for each class; and their number.
    quantiles: torch.Tensor
    images: torch.Tensor

    @classmethod
    def fit(cls, statistics: Statistics, held: HeldOut) -> "Familiarity":
        seen = statistics.counts > 0
        present = Statistics(statistics.counts[seen], statistics.means[seen], statistics.scatter)
        head, scale = heads.discriminant(present), heads.variances_of(present).rsqrt()
        fitted = cls(*head, scale, torch.zeros(len(RATES)), torch.tensor(len(held.labels)))
        if len(held.labels):
            scores, order = fitted(held.features).sort()
            weights = balanced_weights(held.labels)[order]
            fitted.quantiles[:] = torch.from_numpy(np.interp(RATES, weights.cumsum(0) - weights / 2, scores))
        return fitted

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        centre, weight, bias, scale = (tensor.to(features.device) for tensor in self[:4])
        distances = (((features.float() - centre) * scale).square().sum(1) + 1e-12).sqrt()
        return Head(centre, weight, bias)(features).amax(1) / distances

    def threshold(self, rate: float) -> float:
        """The score below which this share of the known classes' images falls."""
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < 1:
            raise ConfigError(f"unknown is the share of known images to turn away, such as 0.1; got {rate!r}")
        if rate * int(self.images) < 1:
            raise ConfigError(
                f"a rate of {rate:g} can't be set from {int(self.images)} held-out images; raise it"
            )
        return float(np.interp(rate, RATES, self.quantiles))
