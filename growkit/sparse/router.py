"""The subspace router: a stored mean and a few directions for each class of each task."""

import torch
from torch import nn

from growkit.sparse.state import State


class Router(nn.Module):
    """An input belongs to the class whose flat through the mean, along its directions, lies nearest."""

    means: torch.Tensor
    tasks: torch.Tensor
    classes: torch.Tensor
    directions: torch.Tensor
    # For each direction, the row of `means` that it belongs to.
    rows: torch.Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        for name in ("means", "tasks", "classes", "directions", "rows"):
            self.register_buffer(name, state[name])
        count, size = self.means.shape
        fits = self.tasks.shape == self.classes.shape == (count,) and self.directions.shape == (
            len(self.rows),
            size,
        )
        if not fits or not ((self.rows >= 0) & (self.rows < count)).all() or (self.tasks < 0).any():
            raise ValueError("the router's statistics do not belong together")

    def distances(self, features: torch.Tensor) -> torch.Tensor:
        """Squared, from each input to each row of `means`, `tasks` and `classes`."""
        with torch.autocast(features.device.type, enabled=False):
            features = features.to(self.means.dtype)
            distances = torch.addmm(self.means.square().sum(1), features, self.means.T, alpha=-2)
            centres = (self.directions * self.means[self.rows]).sum(1)
            along = torch.addmm(-centres, features, self.directions.T)
            distances.index_add_(1, self.rows, along.square_(), alpha=-1)
            return distances + features.square().sum(1, keepdim=True)


def extended(
    router: Router | None, features: torch.Tensor, labels: torch.Tensor, task: int, rank: int
) -> Router:
    """The router with one more task, and `rank` directions for each of its classes."""
    classes = labels.unique()
    parts = [_fit(features[labels == label].float(), rank) for label in classes]
    counts = torch.tensor([len(directions) for _, directions in parts], device=labels.device)
    first_row = 0 if router is None else len(router.means)
    state = {
        "means": torch.stack([mean for mean, _ in parts]),
        "tasks": torch.full_like(classes, task),
        "classes": classes,
        "directions": torch.cat([directions for _, directions in parts]),
        "rows": torch.repeat_interleave(counts) + first_row,
    }
    if router is not None:
        state = {name: torch.cat([getattr(router, name), tensor]) for name, tensor in state.items()}
    return Router(state)


def _fit(samples: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit a class's mean and directions by probabilistic PCA, each weighted by how far it stands out."""
    mean = samples.mean(0)
    centred = samples - mean
    # With as many directions as samples, the statistics would be the samples.
    rank = min(rank, len(samples) // 4, samples.shape[1] - 1)
    if rank < 1:
        return mean, centred[:0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(centred.cpu(), q=min(rank + 8, *samples.shape), niter=4)
    variances = values[:rank].square().to(mean.device)
    rest = (centred.square().sum() - variances.sum()) / (samples.shape[1] - rank)
    weights = (1 - rest / variances).nan_to_num(0, 0, 0).clamp(0, 1).sqrt()
    return mean, vectors[:, :rank].T.to(mean.device) * weights[:, None]
