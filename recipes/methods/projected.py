"""sparsegrow-projected: one network, whose steps avoid the input subspaces of earlier tasks."""

from collections.abc import Callable
from typing import Any

from growkit.recipes.config.shared import setting
from growkit.recipes.methods.sparsegrow import SparseGrowMethod, SparseSettings
from growkit.recipes.scenarios.catalog import SCENARIOS
from growkit.recipes.training.method import Batches

from growkit.sparse.projected import ProjectedSparseGrow


class Projected(SparseGrowMethod):
    name = "sparsegrow-projected"
    growths = ("none", "widen", "auto")

    class Settings(SparseSettings):
        softness: float = setting(1.0, "Projected: lower forgets less and learns slower.", low=1e-6)

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        # Projecting a step costs the same whatever the batch.
        batch = {"batch_size": 256} if "mnist" in config.scenario else {}
        usual = {"lr": 0.1, "softness": 0.5, "growth": "auto", **batch}
        if config.preset != "convolutional" or config.literal:
            return usual
        # New classes come from the solved head, which needs features that stand still more than new ones.
        brings_classes = config.groups or SCENARIOS[config.scenario].groups
        return usual | {"lr": 0.03} | ({"softness": 0.01, "growth": "none"} if brings_classes else {})

    def make_sparse(self) -> ProjectedSparseGrow:
        config = self.config
        options = {"softness": config.softness, "literal": config.literal, "seed": config.seed}
        return ProjectedSparseGrow(self.model, self.optimizer, **options)

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.sparse.end_task(sample())
