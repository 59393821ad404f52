"""Describe an image by the small patches that occur in each part of it (after Coates and Ng, 2011).

A network that has trained on two classes sees little of what tells other classes apart. These filters are
learned without labels, on the first task's images, and so serve the later tasks as well as the first.
"""

from collections.abc import Sequence

import torch
from torch.nn import functional

from growkit.sparse.state import State

_SIDE, _GRID = 6, 3
# Each filter gives 18 features. The covariance of so many takes 85 MB, and needs thousands of images.
_MOST_FILTERS, _IMAGES_FOR_A_FILTER = 256, 16
_IMAGES, _PATCHES, _ROUNDS = 2000, 50_000, 10
# These keep noise from being amplified: in a flat patch, and in the directions in which patches vary least.
_CONTRAST_FLOOR, _WHITENING_FLOOR = 0.0025, 0.3


def has_patches(shape: Sequence[int]) -> bool:
    """Whether an input of this shape is an image with room for patches."""
    return len(shape) == 3 and shape[0] <= 4 and min(shape[1:]) >= 2 * _SIDE


def learn_filters(images: torch.Tensor) -> State:
    """Cluster the images' whitened patches by spherical k-means. Each centre becomes a filter."""
    count = min(max(len(images) // _IMAGES_FOR_A_FILTER, 4), _MOST_FILTERS)
    generator = torch.Generator().manual_seed(0)
    sample = images[torch.randperm(len(images), generator=generator)[:_IMAGES]].float().cpu()
    floor = (_CONTRAST_FLOOR * sample.var()).clamp(min=1e-12)
    patches = functional.unfold(sample, _SIDE, stride=_SIDE // 2).mT.flatten(0, 1)
    patches = patches[torch.randperm(len(patches), generator=generator)[:_PATCHES]]
    patches = functional.layer_norm(patches, patches.shape[1:], eps=float(floor))
    mean = patches.mean(0)
    variances, axes = torch.linalg.eigh(patches.T.cov())
    whitening = axes * (variances + _WHITENING_FLOOR).rsqrt()
    patches = (patches - mean) @ whitening
    centres = functional.normalize(torch.randn(count, len(patches), generator=generator) @ patches)
    for _ in range(_ROUNDS):
        responses = patches @ centres.T
        nearest = responses.abs().argmax(1)
        weighted = patches * responses.gather(1, nearest[:, None])
        centres = functional.normalize(centres.index_add(0, nearest, weighted))
    filters = centres @ whitening.T
    # A filter that sums to zero ignores a patch's brightness, which then need not be subtracted.
    centred = (filters - filters.mean(1, keepdim=True)).view(count, -1, _SIDE, _SIDE)
    state = {"filters": centred, "biases": -filters @ mean, "floor": floor}
    return {name: tensor.to(images.device) for name, tensor in state.items()}


def feature_count(state: State) -> int:
    return 2 * _GRID**2 * len(state["filters"])


def patch_features(state: State, images: torch.Tensor) -> torch.Tensor:
    """Average each filter's positive and negative responses over each cell of a 3×3 grid."""
    filters = state["filters"].float().contiguous(memory_format=torch.channels_last)
    features = []
    with torch.autocast(images.device.type, enabled=False):
        # On a CPU the responses to a few images stay in the cache.
        for part in images.float().split(4 if images.is_cpu else 256):
            moments = torch.cat([part.mean(1, keepdim=True), part.square().mean(1, keepdim=True)], 1)
            mean, square = functional.avg_pool2d(moments, _SIDE, 1).split(1, 1)
            gain = ((square - mean.square()).clamp(min=0) + state["floor"]).rsqrt()
            responses = functional.conv2d(part.contiguous(memory_format=torch.channels_last), filters)
            responses = torch.addcmul(state["biases"][:, None, None], responses, gain)
            both, positive = (functional.adaptive_avg_pool2d(r, _GRID) for r in (responses, responses.relu()))
            features.append(torch.cat([positive, positive - both], 1).flatten(1))
    return torch.cat(features).clamp(min=1e-12).sqrt()
