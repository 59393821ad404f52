"""At a task's end, add its classes to the routers, and choose between them on held-out training data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from growkit.errors import RequestError
from growkit.sparse.discriminant import (
    BLENDS,
    choose_features,
    choose_tasks,
    discriminant,
    pooled_inputs,
    scores,
    with_classes,
)
from growkit.sparse.feature_statistics import Statistics
from growkit.sparse.routed_model import RoutedModel, Routes
from growkit.sparse.router import extended
from growkit.sparse.state import State, section
from growkit.trace.example import Example

# Batches, with their class numbers.
Pairs = Sequence[tuple[Example, torch.Tensor]]
ROUTERS = {"auto": BLENDS, "subspace": (math.inf,), "networks": (0.0,), "both": BLENDS[1:-1]}
# If the subspace router sends this share of the second task's inputs to it, `auto` looks no further.
_FAULTLESS = 0.998


def _held_out(labels: torch.Tensor) -> torch.Tensor:
    """Every fifth sample of each class."""
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        mask[(labels == label).nonzero()[4::5, 0]] = True
    return mask


@dataclass
class RouterFit:
    """What later tasks need, and a finished predictor does not."""

    # For each task's network, the moments of its features.
    moments: list[Statistics] = field(default_factory=list)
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
        # The networks' statistics must begin with the first task, and have no gap.
        uses_networks = min(blends) < math.inf and len(self.moments) == task
        if uses_networks and task:
            model.router = extended(earlier, inputs[~held], labels[~held], task, rank)
            is_own = model.router.tasks[model.router.nearest(inputs[held])] == task
            uses_networks = not (task == 1 and math.inf in blends and is_own.float().mean() >= _FAULTLESS)
        if not (uses_networks and self._add_masks(routes, model, pairs[0][0], task)):
            self.moments, routes.network_features, routes.discriminants, routes.blend = [], {}, {}, math.inf
            return
        passes = [self._pass(routes, model, pairs, network) for network in range(task + 1)]
        if task and held.any():
            self._try_blends(model, passes, inputs, labels, held)
        self.moments = [
            with_classes(m, f, labels) for m, (_, f) in zip([*self.moments, None], passes, strict=True)
        ]
        routes.discriminants = {str(k): discriminant(m) for k, m in enumerate(self.moments[:-1])}
        routes.blend = max(blends, key=lambda blend: self.accuracies[BLENDS.index(blend)])

    def _try_blends(
        self,
        model: RoutedModel,
        passes: Sequence[tuple[torch.Tensor, torch.Tensor]],
        inputs: torch.Tensor,
        labels: torch.Tensor,
        held: torch.Tensor,
    ) -> None:
        """Fit without the held-out samples, as `model.router` was, and score the answers for them."""
        assert model.router is not None
        by_network = [
            scores(discriminant(with_classes(moments, features[~held], labels[~held])), features[held])
            for moments, (_, features) in zip(self.moments, passes, strict=False)
        ]
        distances = model.router.distances(inputs[held])
        answers = torch.stack(
            [model.masked(k, logits[held]).argmax(1) for k, (logits, _) in enumerate(passes)], 1
        )
        for index, blend in enumerate(BLENDS):
            chosen = choose_tasks(by_network, distances, model.router.tasks, blend)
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
        parts = [{"means": m.means, "scatter": m.scatter, "count": m.counts.sum()} for m in self.moments]
        state = {f"routed/moments/{k}/{key}": t for k, part in enumerate(parts) for key, t in part.items()}
        return {**state, "routed/accuracies": torch.tensor(self.accuracies, dtype=torch.float64)}

    @staticmethod
    def from_state(extras: State, device: torch.device) -> RouterFit:
        fit = RouterFit()
        while moments := section(extras, f"routed/moments/{len(fit.moments)}", device):
            # Only the total is stored, since no later task adds to these classes.
            counts = torch.nn.functional.pad(moments["count"].view(1), (0, len(moments["means"]) - 1))
            fit.moments.append(Statistics(counts, moments["means"], moments["scatter"]))
        if "routed/accuracies" in extras:
            fit.accuracies = extras["routed/accuracies"].view(len(BLENDS)).tolist()
        return fit
