"""DER++ (Buzzega et al. 2020): replay stored images against their labels, and the logits they once had."""

import torch
from growkit.recipes.config.shared import setting
from growkit.recipes.methods.replay import Replaying, ReplaySettings
from growkit.recipes.training.method import logits
from torch import nn


class DarkReplay(Replaying):
    name = "der++"

    class Settings(ReplaySettings):
        logit_weight: float = setting(0.1, "DER++: of the stored logits' loss (its α).")
        label_weight: float = setting(0.5, "DER++: of the stored labels' loss (its β).")

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Add the two replay losses, in three passes: as in the authors' code, BatchNorm sees each apart."""
        output = logits(network, x)
        loss = self.task_loss(output, y)
        if self.buffer:
            images, stored = self.recall(len(y))
            drift = nn.functional.mse_loss(logits(network, images).float(), stored["logits"])
            images, stored = self.recall(len(y))
            errors = self.task_loss(logits(network, images), stored["labels"])
            loss = loss + self.config.logit_weight * drift + self.config.label_weight * errors
        self.remember(labels=y, logits=output.detach().float())
        return loss
