"""One pass over a task's training set. Nothing in a step waits for the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from growkit.recipes.scenarios.pixels import Pixels
from growkit.recipes.scenarios.tasks import Split
from growkit.recipes.training.augmentation import augmented
from growkit.recipes.training.capture import CapturedStep, TrainingStep
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.method import Method
from growkit.recipes.training.optimizers import set_rate
from torch import nn

from growkit.api.freezing import new_entries
from growkit.sparse.gate import Gate


def batch_plan(size: int, batch_size: int, world: int) -> tuple[int, int]:
    """The steps of an epoch, and their batch size. Batches are all alike; what is left over sits it out."""
    batch = min(batch_size, size - size % world)
    return size // batch, batch


@contextmanager
def only_new_entries(model: nn.Module) -> Iterator[list[Gate]]:
    masks = new_entries(model)
    gates = [Gate(parameter, ~masks[name]) for name, parameter in model.named_parameters()]
    try:
        yield gates
    finally:
        for gate in gates:
            gate.release()


def train_epoch(
    method: Method,
    network: nn.Module,
    data: Split,
    pixels: Pixels,
    machine: Machine,
    part: tuple[int, int, int] = (0, 0, 1),
    gates: Sequence[Gate] = (),
    on_step: Callable[[], None] = lambda: None,
) -> float:
    """Returns the mean loss. `part` is (the task, this epoch, all epochs), for the learning rate."""
    config, optimizer, device = method.config, method.setup.optimizer, machine.device
    total = torch.zeros((), device=device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=config.bf16, cache_enabled=False)

    def eager_step(images: torch.Tensor, labels: torch.Tensor) -> None:
        images, y = (tensor.to(device, non_blocking=True) for tensor in (images, labels))
        method.begin_step(images)
        x = pixels(augmented(images, config.augment))
        optimizer.zero_grad()
        with autocast:
            loss = method.loss(network, x, y)
        loss.backward()
        method.before_step()
        optimizer.step()
        method.after_step()
        for gate in gates:
            gate.restore()
        total.add_(loss.detach())

    step: TrainingStep = (
        CapturedStep(eager_step, method.after_replay, device) if config.capture else eager_step
    )
    steps, batch = batch_plan(len(data), config.batch_size, machine.world)
    order = torch.randperm(len(data))[: steps * batch].view(steps, batch)[:, machine.rank :: machine.world]
    network.train()
    for index, rows in enumerate(order.contiguous().to(data.images.device)):
        set_rate(optimizer, config, part[0], (part[1] + index / steps) / part[2])
        step(data.images.index_select(0, rows), data.labels.index_select(0, rows))
        on_step()
    optimizer.zero_grad()
    return machine.mean(total) / steps
