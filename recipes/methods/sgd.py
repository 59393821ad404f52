"""Fine-tuning: the lower bound, which does nothing against forgetting."""

from typing import Any

from growkit.recipes.training.method import Method


class SGD(Method):
    name = "sgd"

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"lr": 0.003} if config.scenario.startswith("permuted") else {}
