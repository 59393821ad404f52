"""Store what a release of the continual-learning part writes and offers, for later releases to be tested on.

    python tools/pin_continual.py        # with that release installed, in the root of a clone

It uses public names only, so the tests run the same continuations with today's code.
"""

import gzip
import inspect
import json
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import torch
from growkit.cli.main import growkit as command
from safetensors.torch import save_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import growkit
from growkit import recipes

ROOT = Path(__file__).parents[1]
STATES_FOLDER, RUNS_FOLDER = ROOT / "tests/sparse/files/v1", ROOT / "tests/recipes/files/v1"
_DENSITY = {"density": 0.3, "ramp_steps": 4}
STATES: dict[str, tuple[str, dict[str, Any]]] = {
    "ramp-alpha": ("SparseGrow", {"alpha": 0.1}),
    "learned-alpha": ("SparseGrow", {"alpha": 0.1, "reading": "learned"}),
    "ramp-density": ("SparseGrow", _DENSITY),
    "learned-density": ("SparseGrow", {**_DENSITY, "reading": "learned"}),
    "routed": ("RoutedSparseGrow", {**_DENSITY, "reading": "learned", "router_rank": 1}),
    "routed-inherit": ("RoutedSparseGrow", {"alpha": 0.1, "inherit": True, "features": "network"}),
    "projected": ("ProjectedSparseGrow", {"softness": 0.5}),
}
_RUN = {"scenario": "permuted-mnist", "tasks": 3, "width": 6, "epochs": 2, "batch_size": 32, "samples": 32}
_RUN |= {"train_size": 64, "test_size": 50, "generator_width": 2, "lr": 0.03, "device": "cpu"}
_GROWING = {"growth": "widen", "grow_after": 1, "warmup_epochs": 1}
_RESNET = {"model": "resnet18", "width": 1, "tasks": 2, "lr": 0.003, "image_size": 16}
RUNS: dict[str, dict[str, Any]] = {
    **{name: {"method": name, **_GROWING} for name in ("ewc", "lwf", "pre-dfkd", "packnet", "sparsegrow")},
    "adaptcl": {"method": "adaptcl", "alpha": 0.05, "reading": "learned", "optimizer": "adam", "lr": 0.003},
    "routed": {"method": "sparsegrow-routed", "scenario": "class-mnist", "density": 0.4, "router_rank": 1},
    "projected": {"method": "sparsegrow-projected", "softness": 0.01},
    "sparsegrow-resnet": {"method": "sparsegrow", "growth": "none", **_RESNET},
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


def pin_states() -> None:
    expected = {}
    for name in STATES:
        torch.manual_seed(0)
        sparse, file = make(name), STATES_FOLDER / f"{name}.safetensors"
        train(sparse, 0, 5)
        sparse.end_task([task(0)])
        train(sparse, 1, 2)
        sparse.expand(task(1)[0], 1)
        train(sparse, 1, 1)
        sparse.save(file)
        sparse, seen = continuation(name, file)
        expected |= {f"{name}/{key}": tensor for key, tensor in seen.items()}
        if name.startswith("routed"):
            growkit.save(sparse.export(), STATES_FOLDER / f"{name}-exported.safetensors")
    save_file(expected, STATES_FOLDER / "expected.safetensors")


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


def pin_run(name: str, scratch: Path) -> None:
    """The finished run, with the checkpoint from the middle of its second task."""
    settings = {**_RUN, **RUNS[name], "data_dir": scratch, "out": scratch / name}
    checkpoint, folder = scratch / name / "checkpoint.safetensors", RUNS_FOLDER / name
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
    shutil.copytree(scratch / name, folder, dirs_exist_ok=True)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace(str(scratch), "data"))


def arguments(function: Any) -> list[list[str]]:
    found = inspect.signature(function).parameters.values()
    return [
        [item.name, item.kind.name, "" if item.default is item.empty else repr(item.default)]
        for item in found
    ]


def members(thing: Any) -> dict[str, Any]:
    """Each public name, with the arguments of a method, or else the value if that is a plain one."""
    found = {"__init__": arguments(type(thing))}
    for name in set(dir(thing)) - set(dir(nn.Module())):
        if not name.startswith("_") and not name[-1].isdigit():
            value = getattr(thing, name)
            plain = value if isinstance(value, int | float | str) else None
            found[name] = arguments(value) if inspect.isroutine(value) else plain
    return found


def surface() -> dict[str, dict[str, Any]]:
    found = {}
    for kind in ("SparseGrow", "RoutedSparseGrow", "ProjectedSparseGrow"):
        model = network()
        found[kind] = members(getattr(growkit, kind)(model, torch.optim.SGD(model.parameters(), 0.1)))
    found["RoutedModel"] = members(growkit.load(STATES_FOLDER / "routed-exported.safetensors", network()))
    found["recipes"] = {name: arguments(getattr(recipes, name)) for name in recipes.__all__}
    for name in ("run", "report", "reproduce"):
        found[f"growkit {name}"] = {
            flag: {"type": option.type.name, "choices": list(getattr(option.type, "choices", ()))}
            for option in command.commands[name].get_params(click.Context(command))
            for flag in (*option.opts, *option.secondary_opts)
        }
    return found


if __name__ == "__main__":
    STATES_FOLDER.mkdir(parents=True, exist_ok=True)
    pin_states()
    with tempfile.TemporaryDirectory() as temporary:
        write_digits(Path(temporary))
        for run_name in RUNS:
            pin_run(run_name, Path(temporary))
    lines = [
        f"{json.dumps(f'{owner}.{name}')}: {json.dumps(about)}"
        for owner, names in surface().items()
        for name, about in sorted(names.items())
    ]
    (RUNS_FOLDER / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
