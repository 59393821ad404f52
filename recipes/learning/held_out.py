"""The features of a few images of each class, by which a classifier is scored and calibrated."""

from typing import NamedTuple

import torch

UNSCORED = -1


class HeldOut(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    # A hash of each image. The lowest are chosen, which is a random sample whatever the order of arrival.
    keys: torch.Tensor
    # 1 or 0 when it was last scored.
    was_right: torch.Tensor

    @classmethod
    def empty(cls, width: int) -> "HeldOut":
        none = torch.zeros(0, dtype=torch.int64)
        return cls(torch.zeros(0, width, dtype=torch.bfloat16), none, none, none)

    def plus(self, features: torch.Tensor, labels: torch.Tensor, keys: torch.Tensor) -> "HeldOut":
        added = (features.bfloat16(), labels, keys, torch.full_like(labels, UNSCORED))
        return HeldOut(*map(torch.cat, zip(self, added, strict=True)))

    def rows(self, chosen: torch.Tensor) -> "HeldOut":
        return HeldOut(*(column[chosen] for column in self))


def quota(classes: int) -> int:
    """The most images held out of one class: more with few classes, so that enough calibrate."""
    return max(20, 400 // classes)


def ranks(labels: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Each image's place among those of its class, by key."""
    order = keys.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    places = torch.arange(len(order)) - torch.searchsorted(labels[order], labels[order])
    return places[order.argsort()]


def choose(labels: torch.Tensor, keys: torch.Tensor, classes: int) -> torch.Tensor:
    """Mark the images to hold out: a fifth of each class up to the quota, but no only image or copy."""
    sizes = labels.bincount()[labels]
    _, copy_of, copies = keys.unique(return_inverse=True, return_counts=True)
    is_single = copies[copy_of] == 1
    places = ranks(torch.where(is_single, labels, -1), keys)
    return is_single & (sizes > 1) & (places < (sizes // 5).clamp(1, quota(classes)))
