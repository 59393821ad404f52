"""SparseGrow's states and the run folders that tools/pin_release.py stores.

It uses public names only, so the tests run the same continuations with today's code.
"""

import gzip
import shutil
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pin_classifier import COLOURS, paint
from safetensors.torch import save_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import growkit
from growkit import recipes

_DENSITY = {"density": 0.3, "ramp_steps": 4}
STATES: dict[str, tuple[str, dict[str, Any]]] = {
    "ramp-alpha": ("SparseGrow", {"alpha": 0.1}),
    "learned-alpha": ("SparseGrow", {"alpha": 0.1, "threshold_mode": "learned"}),
    "ramp-density": ("SparseGrow", _DENSITY),
    "learned-density": ("SparseGrow", {**_DENSITY, "threshold_mode": "learned"}),
    "routed": ("RoutedSparseGrow", {**_DENSITY, "threshold_mode": "learned", "router_rank": 1}),
    "routed-inherit": ("RoutedSparseGrow", {"alpha": 0.1, "inherit": True, "features": "network"}),
    "projected": ("ProjectedSparseGrow", {"softness": 0.5}),
}
_RUN = {"scenario": "permuted-mnist", "tasks": 3, "width": 6, "epochs": 2, "batch_size": 32, "samples": 32}
_RUN |= {"train_size": 64, "test_size": 50, "generator_width": 2, "lr": 0.03, "device": "cpu"}
_GROWING = {"growth": "widen", "grow_after": 1, "warmup_epochs": 1}
_RESNET = {"model": "resnet18", "width": 1, "tasks": 2, "lr": 0.003, "image_size": 16}
_PHOTOS = {"model": "mlp", "image_size": 4, "batch_size": 8, "train_size": None, "test_size": None}
RUNS: dict[str, dict[str, Any]] = {
    **{name: {"method": name, **_GROWING} for name in ("ewc", "lwf", "pre-dfkd", "packnet", "sparsegrow")},
    "adaptcl": {
        "method": "adaptcl",
        "alpha": 0.05,
        "threshold_mode": "learned",
        "optimizer": "adam",
        "lr": 0.003,
    },
    "routed": {"method": "sparsegrow-routed", "scenario": "class-mnist", "density": 0.4, "router_rank": 1},
    "projected": {"method": "sparsegrow-projected", "softness": 0.01},
    "sparsegrow-resnet": {"method": "sparsegrow", "growth": "none", **_RESNET},
    **{name: {"method": name, "buffer_size": 8} for name in ("er", "der++")},
    "folders": {"method": "sgd", "scenario": "folders", "tasks": 2, **_PHOTOS},
}


def network() -> nn.Module:
    convolution = [nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(36, 6), nn.ReLU(), nn.Linear(6, 3))


def task(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator, labels = torch.Generator().manual_seed(number), torch.arange(24) % 3
    centres = 4 * torch.rand(3, 1, 3, 3, generator=generator) - 2
    return centres[labels] + torch.rand(24, 1, 3, 3, generator=generator), labels


def make(name: str) -> Any:
    model, (kind, options) = network(), STATES[name]
    return getattr(growkit, kind)(model, torch.optim.SGD(model.parameters(), 0.02, 0.9), **options)


def train(sparse: Any, number: int, steps: int) -> None:
    x, y = task(number)
    for _ in range(steps):
        sparse.optimizer.zero_grad()
        (nn.functional.cross_entropy(sparse.model.train()(x), y) + sparse.penalty()).backward()
        sparse.optimizer.step()


@torch.no_grad()
def outputs(model: nn.Module) -> torch.Tensor:
    return model.eval()(torch.cat([task(number)[0][:4] for number in range(3)]))


def continuation(name: str, file: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """From a stored state, through the end of its task, a growth and one more task."""
    sparse = make(name)
    sparse.load(file)
    seen = {"loaded": outputs(sparse.model)}
    train(sparse, 1, 4)
    seen["thresholds"] = torch.cat([torch.zeros(0), *sparse.thresholds.values()])
    sparse.end_task([task(1)])
    sparse.expand(task(1)[0], 1)
    train(sparse, 2, 5)
    sparse.end_task([task(2)])
    preserved = torch.cat([mask.flatten() for mask in sparse.preserved.values()])
    return sparse, {**seen, "continued": outputs(sparse.export()), "preserved": preserved}


def pin_states(folder: Path) -> None:
    folder.mkdir()
    expected = {}
    for name in STATES:
        torch.manual_seed(0)
        sparse, file = make(name), folder / f"{name}.safetensors"
        train(sparse, 0, 5)
        sparse.end_task([task(0)])
        train(sparse, 1, 2)
        sparse.expand(task(1)[0], 1)
        train(sparse, 1, 1)
        sparse.save(file)
        sparse, seen = continuation(name, file)
        expected |= {f"{name}/{key}": tensor for key, tensor in seen.items()}
        if name.startswith("routed"):
            growkit.save(sparse.export(), folder / f"{name}-exported.safetensors")
    save_file(expected, folder / "expected.safetensors")


def write_digits(root: Path) -> Path:
    """Ten noisy 8×8 patterns, in MNIST's files."""
    (folder := root / "MNIST" / "raw").mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    patterns = (torch.rand(10, 8, 8, generator=generator) < 0.25) * 200
    for part, count in (("train", 400), ("t10k", 100)):
        labels = torch.arange(count) % 10
        images = patterns[labels] + torch.randint(56, (count, 8, 8), generator=generator)
        for kind, tensor in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{tensor.ndim + 1}I", 0x800 + tensor.ndim, *tensor.shape)
            data = gzip.compress(header + tensor.to(torch.uint8).numpy().tobytes())
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(data)
    return root


def write_data(root: Path) -> Path:
    """The data of every run in RUNS."""
    paint(root / "photos", list(COLOURS), seed=0)
    return write_digits(root)


def data_of(name: str, root: Path) -> Path:
    return root / "photos" if RUNS[name].get("scenario") == "folders" else root


def pin_run(name: str, folder: Path, scratch: Path) -> None:
    """The finished run, with the checkpoint from the middle of its second task."""
    settings = {**_RUN, **RUNS[name], "data_dir": data_of(name, scratch), "out": scratch / name}
    settings = {key: value for key, value in settings.items() if value is not None}
    checkpoint = scratch / name / "checkpoint.safetensors"
    # Each task has two epochs of two steps; PackNet retrains for one more, and a warm-up is one too.
    steps_left = 2 * (3 + (name == "packnet") + ("warmup_epochs" in settings))

    def interrupt(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        nonlocal steps_left
        steps_left -= bool(optimizer.defaults["fused"])
        if steps_left < 0:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), register_optimizer_step_post_hook(interrupt):
        recipes.run(**settings)
    interrupted = checkpoint.read_bytes()
    recipes.run(**settings, resume=True)
    checkpoint.write_bytes(interrupted)
    shutil.copytree(scratch / name, folder, ignore=shutil.ignore_patterns(".lock"))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace(str(scratch), "data"))


def pin_runs(folder: Path, scratch: Path) -> None:
    write_data(scratch)
    for name in RUNS:
        pin_run(name, folder / name, scratch)
