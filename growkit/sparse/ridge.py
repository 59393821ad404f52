"""Solve the head for all tasks at once, from sums that hold no sample.

Gradient descent on new classes alone can only raise them above the old ones everywhere or nowhere. Ridge
regression on the summed moments gives the head of joint training, as far as the features stand still.
"""

import torch

from growkit.apply.tensors import carry_tensor
from growkit.plan.resizing import TensorGrowth
from growkit.sparse.feature_statistics import Statistics, ridge
from growkit.sparse.state import State, along

# The logit that is wanted of the right class; the others' is zero.
_MARGIN = 8.0
_RIDGE = 1e-3


def with_task(sums: State, features: torch.Tensor, labels: torch.Tensor, classes: int) -> State:
    """Add a task's features to the sums, in which each task counts alike."""
    statistics = Statistics.empty(features.shape[1], device=features.device).with_classes(classes)
    gram, targets = statistics.add(features, labels.long()).moments()
    task = {"gram": gram, "targets": targets, "mean": targets.sum(0, keepdim=True)}
    brings_classes = bool(sums) and bool(statistics.counts[~sums["targets"].any(1)].any())
    new = {key: total / len(labels) + sums.get(key, 0) for key, total in task.items()}
    return {**new, "has_new_classes": torch.tensor(brings_classes or bool(sums.get("has_new_classes")))}


def solve(sums: State, bias: torch.Tensor | None) -> torch.Tensor:
    """Solve for the head's weight, given its bias, which is preserved."""
    gram, targets = sums["gram"].double(), _MARGIN * sums["targets"].double()
    if bias is not None:
        targets -= bias.detach()[:, None] * sums["mean"]
    return ridge(gram, _RIDGE * gram.diagonal().mean())(targets)


def carried(sums: State, growth: TensorGrowth) -> State:
    """Pad the sums with zeros for new features, which were zero on earlier tasks."""
    columns = along(growth, 1)
    gram = carry_tensor(carry_tensor(sums["gram"], columns).T, columns).contiguous()
    grown = {"targets": carry_tensor(sums["targets"], growth), "mean": carry_tensor(sums["mean"], columns)}
    return {**sums, **grown, "gram": gram}
