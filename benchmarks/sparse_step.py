"""What a SparseGrow step on a later task costs, in dense steps of the same model and optimizer.

python benchmarks/sparse_step.py [mlp] [resnet18]

It counts CPU time on one thread, so that other work on the machine matters little.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import growkit
from growkit.models import MLP, ResNet18

# The model, an input's shape, and the steps in each of the rounds that take turns.
MODELS = {"mlp": (MLP, (784,), 50, 15), "resnet18": (ResNet18, (1, 32, 32), 1, 7)}
SETTINGS: dict[str, dict[str, Any]] = {
    "ramp (the default)": {},
    "learned": {"threshold_mode": "learned"},
    "ramp, density 0.1": {"density": 0.1},
    "learned, density 0.1": {"density": 0.1, "threshold_mode": "learned"},
}


def stepper(name: str, settings: dict[str, Any] | None) -> Callable[[], None]:
    torch.manual_seed(0)
    build, shape, *_ = MODELS[name]
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    sparse = None if settings is None else growkit.SparseGrow(model, optimizer, **settings)
    if sparse:
        sparse.preserve(0.3)
    images, labels = torch.randn(16, 64, *shape), torch.randint(10, (16, 64))

    def step() -> None:
        index = int(torch.randint(len(images), ()))
        loss = nn.functional.cross_entropy(model(images[index]), labels[index])
        if sparse:
            loss = loss + sparse.penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def seconds(step: Callable[[], None], count: int) -> float:
    began = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - began) / count


def main() -> None:
    torch.set_num_threads(1)
    for name in sys.argv[1:] or MODELS:
        *_, count, rounds = MODELS[name]
        dense = stepper(name, None)
        for label, settings in list(SETTINGS.items())[: None if name == "mlp" else 2]:
            sparse = stepper(name, settings)
            pairs = [(seconds(dense, count), seconds(sparse, count)) for _ in range(rounds + 1)][1:]
            ratio = statistics.median(ours / theirs for theirs, ours in pairs)
            base = statistics.median(theirs for theirs, _ in pairs)
            print(f"{name}, batch 64, {label}: {ratio:.2f} dense steps of {1000 * base:.1f} ms", flush=True)


if __name__ == "__main__":
    main()
