"""The training loop of runs and of lessons. Nothing in a step waits for the device."""

from collections.abc import Iterable, Iterator

import torch
from growkit.recipes.training.capture import CapturedStep
from growkit.recipes.training.machine import Machine
from torch.optim import Optimizer

# The learning rate, the images and their labels.
Batch = tuple[float, torch.Tensor, torch.Tensor]


class Learner:
    """What the loop trains: an optimizer, a loss, and what is done around each step."""

    optimizer: Optimizer

    def losses(self, images: torch.Tensor, labels: torch.Tensor) -> Iterator[torch.Tensor]:
        """The batch's loss, in one part or, to save memory, in several whose gradients add up."""
        raise NotImplementedError

    def before_step(self) -> None:
        """The gradients are ready."""

    def after_step(self) -> None:
        """The optimizer has stepped."""

    def after_replay(self) -> None:
        """A captured step has run, without any of the Python that it was made of."""


def train(
    learner: Learner, batches: Iterable[Batch], machine: Machine, capture: bool = False
) -> Iterator[torch.Tensor]:
    """Take a step on each batch, and yield the sum of the losses so far."""
    optimizer, total = learner.optimizer, torch.zeros((), device=machine.device)

    @torch.enable_grad()
    def eager_step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        for loss in learner.losses(*(tensor.to(machine.device, non_blocking=True) for tensor in batch)):
            loss.backward()
            total.add_(loss.detach())
        learner.before_step()
        optimizer.step()
        learner.after_step()

    step = CapturedStep(eager_step, learner.after_replay, machine.device) if capture else eager_step
    for rate, images, labels in batches:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if capture else rate
        step(images, labels)
        yield total
    optimizer.zero_grad()
