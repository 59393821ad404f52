"""At a task's end, add its classes to the routers, and choose between them on held-out training data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.sparse.discriminant import (
    BLENDS,
    Reading,
    choose_features,
    choose_tasks,
    discriminant,
    pooled_inputs,
    scores,
    with_classes,
)
from growkit.sparse.feature_statistics import Statistics
from growkit.sparse.input_features import reduced
from growkit.sparse.patches import has_patches, learn_filters, patch_features
from growkit.sparse.routed_model import RoutedModel, Routes
from growkit.sparse.router import extended
from growkit.sparse.state import State, section
from growkit.trace.example import Example

# Batches, with their class numbers.
Pairs = Sequence[tuple[Example, torch.Tensor]]
# For each network, its logits and its features.
Passes = Sequence[tuple[torch.Tensor, torch.Tensor]]
ROUTERS = {"auto": BLENDS, "subspace": (math.inf,), "networks": (0.0,), "both": BLENDS[1:-1]}
# If the subspace router sends this share of the second task's inputs to it, `auto` looks no further.
_FAULTLESS = 0.998
# The weights that a router's vote may have beside a network's logits.
_VOTES = (0.0, 0.1, 0.3, 1.0, 3.0)


def _held_out(labels: torch.Tensor) -> torch.Tensor:
    """Every fifth sample of each class."""
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        mask[(labels == label).nonzero()[4::5, 0]] = True
    return mask


def _best_vote(
    model: RoutedModel, task: int, logits: torch.Tensor, opinion: torch.Tensor, labels: torch.Tensor
) -> float:
    """Choose the weight of a router's vote: the smallest with which most answers are right."""

    def right(weight: float) -> int:
        joined = model.masked(task, model.with_vote(task, logits, opinion, weight))
        return int((joined.argmax(1) == labels).sum())

    return max(_VOTES, key=right)


def _stored(statistics: Statistics, prefix: str) -> State:
    # Only the total count is stored, since no later task adds to these classes.
    parts = {"means": statistics.means, "scatter": statistics.scatter, "count": statistics.counts.sum()}
    return {f"{prefix}/{key}": tensor for key, tensor in parts.items()}


def _restored(extras: State, prefix: str, device: torch.device) -> Statistics | None:
    if not (parts := section(extras, prefix, device)):
        return None
    counts = nn.functional.pad(parts["count"].view(1), (0, len(parts["means"]) - 1))
    return Statistics(counts, parts["means"], parts["scatter"])


@dataclass
class RouterFit:
    """What later tasks need, and a finished predictor does not."""

    # For each task's network, the moments of its features.
    moments: list[Statistics] = field(default_factory=list)
    patch_moments: Statistics | None = None
    # For each of BLENDS, the accuracies on held-out inputs, summed over the tasks after the first.
    accuracies: list[float] = field(default_factory=lambda: [0.0] * len(BLENDS))

    @torch.no_grad()
    def add_task(
        self,
        routes: Routes,
        model: RoutedModel,
        pairs: Pairs,
        rank: int,
        blends: Sequence[float],
    ) -> None:
        """Add the classes of the task that ends to `routes`. `model` has its networks, with that task's."""
        earlier, labels = routes.router, torch.cat([y for _, y in pairs])
        task = 0 if earlier is None else int(earlier.tasks.max()) + 1
        outputs = model.run_task(task, pairs[0][0]).shape[-1]
        if not 0 <= int(labels.min()) <= int(labels.max()) < max(outputs, 2):
            raise RequestError(f"the class numbers must be below the model's {outputs} outputs")
        inputs, held = torch.cat([model.features(x) for x, _ in pairs]), _held_out(labels)
        routes.router = extended(earlier, inputs, labels, task, rank)
        # Until the end, `model` has routers that have not seen the held-out samples.
        model.router = extended(earlier, inputs[~held], labels[~held], task, rank)
        reading = Reading(model.router.distances(inputs[held]))
        is_own = model.router.tasks[reading.distances.argmin(1)] == task
        is_faultless = task == 1 and math.inf in blends and is_own.float().mean() >= _FAULTLESS
        # The networks' statistics must begin with the first task, and have no gap.
        uses_networks = min(blends) < math.inf and len(self.moments) == task and not is_faultless
        if uses_networks and self._add_masks(routes, model, pairs[0][0], task):
            passes = [self._pass(routes, model, pairs, network) for network in range(task + 1)]
            reading = reading._replace(patches=self._add_patches(routes, model, inputs, labels, held))
            if task and held.any():
                self._try_blends(model, passes, reading, labels, held)
            self._add_networks(routes, passes, labels, blends)
            logits = [passes[-1][0]]
        else:
            self.moments, routes.network_features, routes.discriminants, routes.blend = [], {}, {}, math.inf
            self.patch_moments, routes.patches = None, {}
            logits = [model.run_task(task, x) for x, _ in pairs]
        # A state from before there were votes goes on without.
        if len(routes.votes) == task and routes.masks_logits and logits[0].ndim == 2 and outputs > 1:
            own = torch.cat(logits)[held]
            votes = [_best_vote(model, task, own, each, labels[held]) for each in reading.opinions()]
            routes.votes = routes.votes | {task: votes}

    def _add_patches(
        self,
        routes: Routes,
        model: RoutedModel,
        inputs: torch.Tensor,
        labels: torch.Tensor,
        held: torch.Tensor,
    ) -> torch.Tensor | None:
        """Fit the discriminant on patches, if inputs are images. Return its scores of the held-out ones."""
        if not self.moments and routes.feature_layer is None:
            shape = reduced(routes.input_shape or ())
            is_convolutional = any(isinstance(module, nn.Conv2d) for module in model.network.modules())
            if is_convolutional and has_patches(shape) and inputs.shape[1] == math.prod(shape):
                routes.patches = learn_filters(model.images(inputs))
        if not routes.patches:
            return None
        features = patch_features(routes.patches, model.images(inputs))
        moments = with_classes(self.patch_moments, features[~held], labels[~held])
        unseen = scores(discriminant(moments), features[held])
        classes, rows = labels.unique(return_inverse=True)
        self.patch_moments = moments.add(features[held], rows[held] + len(moments.means) - len(classes))
        routes.patches = routes.patches | {"discriminant": discriminant(moments)}
        return unseen

    def _add_networks(
        self, routes: Routes, passes: Passes, labels: torch.Tensor, blends: Sequence[float]
    ) -> None:
        self.moments = [
            with_classes(m, f, labels) for m, (_, f) in zip([*self.moments, None], passes, strict=True)
        ]
        routes.discriminants = {str(k): discriminant(m) for k, m in enumerate(self.moments[:-1])}
        routes.blend = max(blends, key=lambda blend: self.accuracies[BLENDS.index(blend)])

    def _try_blends(
        self, model: RoutedModel, passes: Passes, reading: Reading, labels: torch.Tensor, held: torch.Tensor
    ) -> None:
        """Fit without the held-out samples, as `model.router` was, and score the answers for them."""
        assert model.router is not None
        by_network = [
            scores(discriminant(with_classes(moments, features[~held], labels[~held])), features[held])
            for moments, (_, features) in zip(self.moments, passes, strict=False)
        ]
        answers = torch.stack(
            [model.masked(k, logits[held]).argmax(1) for k, (logits, _) in enumerate(passes)], 1
        )
        for index, blend in enumerate(BLENDS):
            chosen = choose_tasks(by_network, reading, model.router.tasks, blend)
            is_right = answers.gather(1, chosen[:, None])[:, 0] == labels[held]
            self.accuracies[index] += float(is_right.float().mean())

    @staticmethod
    def _add_masks(routes: Routes, model: RoutedModel, x: Example, task: int) -> bool:
        layers = [
            name.removesuffix("weight").rstrip(".")
            for name in routes.owners
            if f".{name}".endswith(".weight")
        ]
        with pooled_inputs(model.network, layers, model.main_input(x)) as pooled:
            is_classifier = model.run_task(task, x).ndim == 2
        masks = choose_features(pooled) if is_classifier else {}
        routes.network_features |= {f"{task}/{layer}": mask for layer, mask in masks.items()}
        return bool(masks)

    @staticmethod
    def _pass(
        routes: Routes, model: RoutedModel, pairs: Pairs, task: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, features = zip(*(model.task_features(task, x, routes) for x, _ in pairs), strict=True)
        return torch.cat(logits), torch.cat(features)

    def state(self) -> State:
        state = {"routed/accuracies": torch.tensor(self.accuracies, dtype=torch.float64)}
        for task, moments in enumerate(self.moments):
            state |= _stored(moments, f"routed/moments/{task}")
        return state | (_stored(self.patch_moments, "routed/moments/patches") if self.patch_moments else {})

    @staticmethod
    def from_state(extras: State, device: torch.device) -> RouterFit:
        fit = RouterFit(patch_moments=_restored(extras, "routed/moments/patches", device))
        while moments := _restored(extras, f"routed/moments/{len(fit.moments)}", device):
            fit.moments.append(moments)
        if "routed/accuracies" in extras:
            fit.accuracies = extras["routed/accuracies"].view(len(BLENDS)).tolist()
        return fit
