"""Experience replay (Chaudhry et al. 2019): each batch is joined by one of stored images."""

import torch
from growkit.recipes.methods.replay import Replaying
from growkit.recipes.training.method import logits
from torch import nn


class ER(Replaying):
    name = "er"

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        labels = y
        if self.buffer:
            images, stored = self.recall(len(y))
            labels = torch.cat([y, stored["labels"]])
            if self.setup.scenario.preprocessing:
                x = torch.cat([x, images])
            else:
                # Loaded together, they are padded to one length.
                x = self.inputs(torch.cat([self.images, stored["images"]]))
        self.remember(labels=y)
        return self.task_loss(logits(network, x), labels)
