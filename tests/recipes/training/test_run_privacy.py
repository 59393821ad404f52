"""A run's folder says nothing of the machine that it ran on, and keeps no image."""

import shutil
from pathlib import Path

import pytest
import torchvision
from photo_support import photograph
from run_support import call

import growkit
from growkit import recipes

SMALL = {"method": "sgd", "image_size": 32, "epochs": 1, "tasks": 2}


def test_no_file_has_an_absolute_path_and_a_moved_run_goes_on(tmp_path, monkeypatch):
    home = tmp_path / "users" / "ada"
    monkeypatch.setenv("HOME", str(home))
    photos = photograph(home / "photos", ["lime", "plum"], 5)
    growkit.save(torchvision.models.squeezenet1_1(), model := tmp_path / "work" / "net.safetensors")
    recipes.run("folders", tmp_path / "work" / "run", data_dir=photos, model=model, **SMALL)
    for file in (tmp_path / "work" / "run").iterdir():
        assert b"/ada" not in file.read_bytes() and tmp_path.name.encode() not in file.read_bytes(), file

    moved = Path(shutil.move(tmp_path / "work", tmp_path / "elsewhere"))
    assert len(recipes.load_test_sets(moved / "run")) == 2
    resume = ("run", "--resume", "--out", moved / "run", "--model")
    assert call(*resume, (moved / "net.safetensors").rename(moved / "renamed.safetensors")).exit_code == 0
    growkit.save(torchvision.models.squeezenet1_1(), moved / "net.safetensors")
    assert "another configuration" not in call(*resume, moved / "renamed.safetensors").stderr
    assert (
        "another configuration"
        in call(*resume, shutil.copy(moved / "net.safetensors", model.parents[1])).stderr
    )


@pytest.mark.parametrize("method", ["der++", "sgd"])
def test_a_finished_run_keeps_no_checkpoint(run, method):
    folder = run(method=method, tasks=2)["folder"]
    assert sorted(file.name for file in folder.iterdir()) == [
        "config.json",
        "model.safetensors",
        "result.json",
    ]
