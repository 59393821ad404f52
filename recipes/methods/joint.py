"""Joint training: the upper bound, which keeps all the data that it has seen."""

from typing import Any

import torch
from growkit.recipes.scenarios.tasks import Split
from growkit.recipes.training.method import Method


class Joint(Method):
    name = "joint"

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"lr": 0.05}

    def training_data(self, task: int) -> Split:
        seen = [each.train() for each in self.setup.scenario.tasks[: task + 1]]
        return Split(torch.cat([split.images for split in seen]), torch.cat([split.labels for split in seen]))
