"""How much of a training epoch is forward, backward and optimizer, and the trainer against a plain loop.

    python benchmarks/trainer_epoch.py share DATA_DIR
    python benchmarks/trainer_epoch.py loop DATA_DIR [IMAGES]    # meant for a GPU

DATA_DIR holds MNIST.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from growkit.recipes.scenarios.build import build_scenario
from growkit.recipes.training.configuration import resolve
from growkit.recipes.training.machine import machine_for
from growkit.recipes.training.stages import Stage
from growkit.recipes.training.trainer import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from growkit.models import ResNet18


def share(label: str, **settings: Any) -> None:
    """An epoch includes taking the batches, scoring the epoch and writing its checkpoint."""
    config = resolve(
        {"scenario": "permuted-mnist", "tasks": 3, "growth": "none", "device": "cpu", **settings}
    )
    clock = dict.fromkeys(("began", "core", "epochs", "last"), 0.0)
    with machine_for(config) as machine, tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(config, build_scenario(config), machine, Path(folder, "checkpoint.safetensors"))
        loss, is_training = trainer.method.loss, False

        def timed_loss(*arguments: Any) -> torch.Tensor:
            clock["began"] = time.perf_counter()
            return loss(*arguments)

        def stop() -> None:
            clock["core"] += time.perf_counter() - clock["began"]

        def progress(doing: str, done: float, total: int) -> None:
            nonlocal is_training
            now = time.perf_counter()
            clock["epochs"] += (now - clock["last"]) * is_training
            clock["last"], is_training = now, doing.endswith("train")

        trainer.method.loss, trainer.method.after_step = timed_loss, stop
        trainer.run(progress)
    print(
        f"{label}: {clock['core'] / clock['epochs']:.1%} of {clock['epochs']:.0f} s in training epochs",
        flush=True,
    )


def loop(data_dir: str, images: int, width: int = 64) -> None:
    """Images a second on the paper's ResNet-18 at batch 64, in the second of two epochs."""
    base = {
        "scenario": "permuted-mnist",
        "method": "sgd",
        "model": "resnet18",
        "batch_size": 64,
        "image_size": 32,
    }
    fast = dict.fromkeys(("capture", "bf16", "channels_last"), True)
    config = resolve({**base, **fast, "data_dir": data_dir, "train_size": images, "width": width})
    with machine_for(config) as machine:
        trainer = Trainer(config, build_scenario(config), machine)
        data, model = trainer.method.training_data(0), ResNet18(width=width).to(machine.device)
        loader = DataLoader(TensorDataset(data.images / 255, data.labels), 64, shuffle=True, drop_last=True)
        optimizer, placed = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), machine.place(data)

        def plain() -> None:
            for x, y in loader:
                loss = nn.functional.cross_entropy(model(x.to(machine.device)), y.to(machine.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loss.item()

        rates = []
        for epoch in (
            plain,
            lambda: trainer.train_epoch(placed, Stage("train"), 1),
        ):
            epoch()
            began = time.perf_counter()
            epoch()
            rates.append(len(data) // 64 * 64 / (time.perf_counter() - began))
    print(
        f"{machine.device}: plain {rates[0]:.0f}/s, trainer {rates[1]:.0f}/s, {rates[1] / rates[0]:.2f} times"
    )


if __name__ == "__main__":
    what, folder, *rest = sys.argv[1:]
    if what == "loop":
        loop(folder, int(rest[0]) if rest else 60000)
    else:
        share("MLP, sparsegrow", data_dir=folder)
        share("MLP, sgd", data_dir=folder, method="sgd")
        share("ResNet-18 of width 8", data_dir=folder, model="resnet18", width=8, tasks=1)
