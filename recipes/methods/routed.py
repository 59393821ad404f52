"""sparsegrow-routed: a sparse network for each task, and a router that picks one for each image."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, ClassVar, Literal

import torch
from growkit.recipes.config.shared import setting
from growkit.recipes.methods.sparsegrow import (
    SparseGrowMethod,
    SparseSettings,
    keeping_pretrained,
    unless_alpha,
)
from growkit.recipes.training.method import Batches

from growkit.sparse.routed import RoutedSparseGrow
from growkit.sparse.routed_model import RoutedModel
from growkit.trace.example import Example


class Routed(SparseGrowMethod):
    name = "sparsegrow-routed"
    growths = ("none", "widen", "auto")
    presets: ClassVar[dict[str, Any]] = {
        name: {"lr": 3e-3, "head": "own"} for name in ("pretrained", "scratch")
    }
    has_fixed_predictor = True
    sparse: RoutedSparseGrow

    class Settings(SparseSettings):
        inherit: bool = setting(False, "Routed: a task's network includes the earlier ones.")
        router: Literal["auto", "subspace", "networks", "both"] = setting(
            "auto", "Routed: what picks a task."
        )
        router_rank: int = setting(24, "Routed: the directions stored for each class.")

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        # Permutations lie so far apart that the router needs little more than their means.
        rank = {"router_rank": 2} if config.scenario.startswith("permuted") else {}
        usual = {
            "threshold_mode": "learned",
            "lr": 0.1,
            "growth": "auto",
            **rank,
            **unless_alpha(config, 0.04),
        }
        if config.preset in ("convolutional", "scratch") and not config.literal:
            # Other networks have far fewer weights to spare than the MLP.
            usual |= {
                "threshold_mode": "ramp",
                **unless_alpha(config, round(1 / max(config.tasks or 4, 4), 4)),
            }
            # The discriminant on patches has thousands of features, and gains from every image.
            usual |= {"samples": 10_000} if 0 < (config.image_size or 0) <= 64 else {}
        return usual | keeping_pretrained(config, can_grow=True)

    def make_sparse(self) -> RoutedSparseGrow:
        config = self.config
        self.needs_every_class = not config.literal
        return RoutedSparseGrow(
            self.model,
            self.optimizer,
            inherit=config.inherit,
            router=config.router,
            router_rank=config.router_rank,
            features="network" if config.preset == "pretrained" else "input",
            **self.options(),
        )

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task(sample())

    def predictor(self) -> RoutedModel:
        return self.sparse.export()

    def task_predictor(self, task: int) -> Callable[[torch.Tensor], torch.Tensor]:
        model = self.predictor()
        return lambda x: model.answer(task, model.run_task(task, Example.of(x)), model.read(Example.of(x)))

    @torch.no_grad()
    def extra_results(self, tests: Callable[[int], Batches]) -> dict[str, Any]:
        model, routes = self.predictor(), self.sparse.routes
        assert routes.router is not None
        confusion, right_class = [], []
        for task in range(self.sparse.tasks):
            batches = [(Example.of(x), y) for x, y in tests(task)]
            rows = torch.cat([model.read(x).opinions()[-1].argmax(1) for x, _ in batches])
            labels = torch.cat([y for _, y in batches])
            chosen = torch.cat([x.call(model.route) for x, _ in batches])
            confusion.append((chosen.bincount(minlength=self.sparse.tasks).double() / len(chosen)).tolist())
            right_class.append((routes.router.classes[rows] == labels).double().mean().item())
        router = {
            "task_accuracy": fmean(row[task] for task, row in enumerate(confusion)),
            "confusion": confusion,
            "kind": "subspace" if math.isinf(routes.blend) else "both" if routes.blend else "networks",
            "alone_aac": fmean(right_class),
            "numbers": sum(
                tensor.numel()
                for tensor in (
                    *routes.router.buffers(),
                    *routes.discriminants.values(),
                    *routes.patches.values(),
                )
            ),
            "per_task_numbers": sum(tensor.numel() for tensor in routes.variants.values()),
        }
        return {**super().extra_results(tests), "router": router}
