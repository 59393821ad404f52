"""Route by what each task's own network makes of an input, with linear discriminants on its features.

A finished task's network never changes, so every later class can be described in its features too: by a
mean, under one covariance. It then tells its own classes from all later ones, and the tasks are asked in
turn: is it the first; if not, is it the second; and so on. No network is asked about an earlier class.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.sparse.feature_statistics import Statistics, lda, ridge
from growkit.sparse.input_features import MainInput, mean_over_positions
from growkit.sparse.state import State

# What the subspace router's log-distances count beside the networks: from all to nothing.
BLENDS = (math.inf, 100.0, 30.0, 10.0, 0.0)
# A covariance of this many features takes 4 MB.
_MOST_FEATURES = 1024
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@contextmanager
def pooled_inputs(network: nn.Module, layers: Iterable[str], main: MainInput) -> Iterator[State]:
    """Record what each dense layer reads, averaged over positions, while a batch passes."""
    pooled: State = {}

    def record(name: str, layer: nn.Module, args: Any) -> None:
        if args and args[0].ndim > 1 and len(args[0]) == len(main.values):
            x = args[0] if isinstance(layer, nn.Linear) else args[0].movedim(1, -1)
            pooled[name] = mean_over_positions(x, main.mask)

    with ExitStack() as hooks:
        for name in layers:
            layer = network.get_submodule(name)
            if isinstance(layer, nn.Linear) or (isinstance(layer, _CONVOLUTIONS) and layer.groups == 1):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        yield pooled


def choose_features(pooled: State) -> State:
    """For each layer, a mask of its input channels: an even sample over the whole network.

    Layers that read the model's own input, or the same tensor as another, add nothing.
    """
    distinct: State = {}
    for name, values in list(pooled.items())[len(pooled) > 1 :]:
        if not any(torch.equal(values, other) for other in distinct.values()):
            distinct[name] = values
    widths = [values.shape[1] for values in distinct.values()]
    mask = torch.zeros(sum(widths), dtype=torch.bool)
    mask[torch.linspace(0, len(mask) - 1, min(len(mask), _MOST_FEATURES)).round().long()] = True
    return {
        name: part.to(pooled[name].device) for name, part in zip(distinct, mask.split(widths), strict=True)
    }


def with_classes(statistics: Statistics | None, features: torch.Tensor, labels: torch.Tensor) -> Statistics:
    """One network's statistics, with the classes of one more task."""
    statistics = statistics or Statistics.empty(features.shape[1], device=features.device)
    classes, rows = labels.unique(return_inverse=True)
    return statistics.with_classes(len(classes)).add(features, len(statistics.means) + rows)


def discriminant(statistics: Statistics) -> torch.Tensor:
    """A row of weights for each class, with its bias last. The fewer the samples, the more shrinkage."""
    count = statistics.counts.sum()
    covariance, shrinkage = (
        statistics.scatter.double() / count,
        0.003 + 0.05 * len(statistics.scatter) / count,
    )
    variances = covariance.diagonal() + 0.01 * covariance.diagonal().mean()
    centre, weight, bias = lda(statistics.means.double(), ridge(covariance, shrinkage * variances))
    return torch.cat([weight, (bias - weight @ centre)[:, None]], 1).float()


def scores(weights: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return nn.functional.linear(features.to(weights.dtype), weights[:, :-1], weights[:, -1])


class Reading(NamedTuple):
    """What the routers make of inputs without any network: a column for each class of each task."""

    # The subspace router's, squared.
    distances: torch.Tensor
    # The scores of the discriminant on an image's patches, where there is one.
    patches: torch.Tensor | None = None

    def of(self, rows: torch.Tensor) -> "Reading":
        return Reading(self.distances[rows], None if self.patches is None else self.patches[rows])

    def nearness(self, weight: float) -> torch.Tensor:
        return -weight * self.distances.clamp(min=1e-12).log()

    def opinions(self) -> list[torch.Tensor]:
        """Each router's scores, on the scale of logits. The last is the better."""
        return [self.nearness(100), *([] if self.patches is None else [self.patches])]


def choose_tasks(
    by_network: Sequence[torch.Tensor], reading: Reading, tasks: torch.Tensor, blend: float
) -> torch.Tensor:
    """Pick a task for each input. Network k's scores have the columns of `reading` from task k on."""
    if math.isinf(blend):
        return tasks[reading.distances.argmin(1)]
    nearness = reading.nearness(blend) + (0 if reading.patches is None else reading.patches)
    passed_on, chances = torch.zeros_like(nearness[:, 0]), []
    for task, own in enumerate(by_network):
        columns = own.shape[1]
        evidence = torch.stack([earlier[:, -columns:] for earlier in by_network[: task + 1]]).mean(0)
        shares, is_own = (evidence + nearness[:, -columns:]).log_softmax(1), tasks[-columns:] == task
        chances.append(passed_on + shares[:, is_own].logsumexp(1))
        passed_on = passed_on + shares[:, ~is_own].logsumexp(1)
    return torch.stack([*chances, passed_on], 1).argmax(1)
