"""Learning without forgetting (Li and Hoiem 2017): on the new data, stay close to the previous model."""

import torch
from growkit.recipes.methods.teacher import Distilling, StrengthSettings
from growkit.recipes.training.method import logits
from torch import nn

_TEMPERATURE = 2


class LwF(Distilling):
    name = "lwf"
    Settings = StrengthSettings

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        output = logits(network, x)
        loss = self.task_loss(output, y)
        if self.teacher is None:
            return loss
        student, teacher = ((z / _TEMPERATURE).log_softmax(1) for z in (output, logits(self.teacher, x)))
        divergence = nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return loss + self.config.strength * _TEMPERATURE**2 * divergence
