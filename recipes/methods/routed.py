"""sparsegrow-routed: a sparse network for each task, and a router that picks one for each image."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from growkit.recipes.config.shared import setting
from growkit.recipes.methods.sparsegrow import SparseGrowMethod, SparseSettings, unless_alpha
from growkit.recipes.training.method import Batches

from growkit.sparse.routed import RoutedSparseGrow
from growkit.sparse.routed_model import RoutedModel


class Routed(SparseGrowMethod):
    name = "sparsegrow-routed"
    growths = ("none", "widen", "auto")
    pretrained_defaults = SparseGrowMethod.pretrained_defaults | {"lr": 3e-3, "head": "own"}
    sparse: RoutedSparseGrow

    class Settings(SparseSettings):
        inherit: bool = setting(False, "Routed: a task's network includes the earlier ones.")
        router_rank: int = setting(24, "Routed: the directions stored for each class.")

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        # Permutations lie so far apart that the router needs little more than their means.
        rank = {"router_rank": 2} if config.scenario.startswith("permuted") else {}
        return {"reading": "learned", "lr": 0.1, "growth": "auto", **rank, **unless_alpha(config, 0.04)}

    def make_sparse(self) -> RoutedSparseGrow:
        config = self.config
        return RoutedSparseGrow(
            self.model,
            self.setup.optimizer,
            inherit=config.inherit,
            router_rank=config.router_rank,
            features="network" if config.is_pretrained else "input",
            **self.options(),
        )

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task(sample())

    def predictor(self) -> RoutedModel:
        return self.sparse.export()

    @torch.no_grad()
    def extra_results(self, tests: Callable[[int], Batches]) -> dict[str, Any]:
        model, routes = self.predictor(), self.sparse.routes
        assert routes.router is not None
        right_task, right_class = [], []
        for task in range(self.sparse.tasks):
            batches = tests(task)
            rows = torch.cat([routes.router.nearest(model.features(x)) for x, _ in batches])
            labels = torch.cat([y for _, y in batches])
            right_task.append((routes.router.tasks[rows] == task).double().mean().item())
            right_class.append((routes.router.classes[rows] == labels).double().mean().item())
        router = {
            "task_accuracy": fmean(right_task),
            "alone_aac": fmean(right_class),
            "numbers": sum(tensor.numel() for tensor in routes.router.buffers()),
            "per_task_numbers": sum(tensor.numel() for tensor in routes.variants.values()),
        }
        return {"router": router}
