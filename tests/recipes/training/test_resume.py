"""A broken run ends as an unbroken one does, and two processes as one does."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from growkit.recipes.training.configuration import methods, resolve
from growkit.recipes.training.runs import execute
from safetensors.torch import load_file

HERE = Path(__file__).parent
GROWING = {"growth": "widen", "warmup_epochs": 2, "grow_after": 2}


def outcome(folder):
    result = json.loads((folder / "result.json").read_text())
    del result["seconds"]
    return result, load_file(folder / "model.safetensors")


def assert_same_outcome(first, second):
    (result, weights), (other_result, other_weights) = outcome(first), outcome(second)
    assert result == other_result
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"method": method, **GROWING}
            for method, kind in sorted(methods().items())
            if method != "adaptcl" and "widen" in kind.growths
        ),
        {"method": "lwf", "growth": "lateral", "optimizer": "adam", "lr": 1e-3},
        {"method": "sparsegrow", "alpha": 1e-3, "threshold_mode": "learned", "growth": "depth"},
        {"method": "sparsegrow-routed", "density": 0.4},
        {"method": "sparsegrow-routed", "scenario": "class-mnist", "router": "both", "density": 0.4},
        {"method": "sparsegrow-projected", "scenario": "class-mnist", "augment": "crop"},
        {"method": "sparsegrow", "model": "resnet18", "width": 2, "channels_last": True, "tasks": 2},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_run_that_is_stopped_after_every_epoch_ends_the_same(small, tmp_path, settings):
    config = resolve({**small, "train_size": 96, "test_size": 20, **settings})
    epochs = len(execute(config, tmp_path / "unbroken", False)["epochs"])
    for stop in range(1, epochs):

        def interrupt(doing, done, total, stop=stop):
            if done > stop:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            execute(config, tmp_path / "broken", True, interrupt)
    assert not (tmp_path / "broken" / "result.json").exists()
    execute(config, tmp_path / "broken", True)
    assert_same_outcome(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
def test_sigkill_in_any_write_or_just_after_growth_loses_nothing(small, tmp_path):
    settings = json.dumps({**small, "method": "sparsegrow", "train_size": 96})
    subprocess.run([sys.executable, HERE / "killed_runs.py", tmp_path, settings], check=True, timeout=300)
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) >= 11
    for folder in killed:
        assert_same_outcome(tmp_path / "unbroken", folder)
        assert not list(folder.glob(".*"))


def test_two_processes_agree_with_each_other_and_with_one(small, run, tmp_path):
    cases = [
        {**small, "name": "sparse", "method": "sparsegrow", "train_size": 128},
        {**small, "name": "lateral", "method": "ewc", "growth": "lateral", "warmup_epochs": 1},
        {**small, "name": "projected", "method": "sparsegrow-projected", **GROWING},
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *local, HERE / "two_ranks.py", tmp_path, json.dumps(cases)], check=True, timeout=300
    )
    for name in ("sparse", "lateral", "projected", "own-loop"):
        first, second = (torch.load(tmp_path / f"{name}-rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    for settings in cases:
        (alone, weights), (shared, shared_weights) = (
            outcome(run(**settings)["folder"]),
            outcome(tmp_path / settings["name"]),
        )
        assert (alone["processes"], shared["processes"]) == (1, 2)
        assert shared["accuracy"] == alone["accuracy"]
        assert shared["params"] == alone["params"]
        torch.testing.assert_close(shared_weights, weights, rtol=0, atol=1e-4)
