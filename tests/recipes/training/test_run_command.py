"""`growkit run`, as a user types it."""

import json
import shutil

import pytest
from growkit.recipes.errors import RunError
from growkit.recipes.training.run_folder import RunFolder
from run_support import call, paint

from growkit import recipes


@pytest.fixture
def command(digits, tmp_path):
    small = ("--tasks", 2, "--width", 16, "--data-dir", digits, "--out", tmp_path / "run")
    return lambda *more: call("run", "permuted-mnist", *small, *more)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_writes_its_result_and_is_never_overwritten(command, tmp_path):
    assert "AAC" in command().stdout
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert {"accuracy", "aac", "bwt", "fwt", "params", "just_learned", "epochs", "growth"} <= result.keys()
    assert result["config"]["method"] == "sparsegrow"
    before = contents(tmp_path / "run")
    assert command("--resume").exit_code == call("run", "--resume", "--out", tmp_path / "run").exit_code == 0
    for more, message in [
        ((), "pass --resume"),
        (("--resume", "--lr", 0.5), "lr is 0.01 there and 0.5 here"),
    ]:
        refused = command(*more)
        assert (refused.exit_code, message in refused.stderr) == (1, True)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        (("--method", "sparsgrow"), 2, "sparsegrow"),
        (("--data-dir", "nowhere"), 1, "MNIST is not in"),
        (("--tasks", 0), 1, "tasks must be at least 1"),
        (("--lr", "nan"), 1, "lr must be"),
        (("--alpha", 1, "--density", 0.1), 1, "not both"),
        (("--method", "sgd", "--channels", 4), 1, "set growth to widen"),
        (("--method", "sgd", "--growth", "auto"), 1, "free capacity"),
        (("--grow-after", 7), 1, "task 7 of 2"),
        (("--device", "abacus"), 1, "abacus"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(command, tmp_path, more, status, message):
    refused = command(*more)
    assert (refused.exit_code, message in refused.stderr) == (status, True), refused.stderr
    assert not (tmp_path / "run").exists()


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_epoch(command, tmp_path):
    refused = command("--method", "ewc", "--strength", 2e9, "--batch-size", 16)
    assert (refused.exit_code, "NaN or infinite in task 2" in refused.stderr) == (1, True)
    assert sorted(contents(tmp_path / "run")) == ["checkpoint.safetensors", "config.json"]
    assert "has not finished" in call("report", tmp_path / "run").stderr


def test_moved_data_is_found_and_other_data_is_refused(run, digits, tmp_path):
    folder = run(tasks=1)["folder"]
    raw = shutil.copytree(digits, tmp_path / "moved") / "MNIST" / "raw"
    assert len(recipes.load_test_sets(folder, raw)) == 1
    for kind in ("images-idx3", "labels-idx1"):
        (train := raw / f"train-{kind}-ubyte.gz").rename(raw / "aside")
        (test := raw / f"t10k-{kind}-ubyte.gz").rename(train)
        (raw / "aside").rename(test)
    with pytest.raises(RunError, match="not what the run"):
        recipes.load_test_sets(folder, raw)


@pytest.mark.parametrize("name", ["config.json", "result.json"])
def test_a_newer_run_format_is_refused(command, tmp_path, name):
    command()
    file = tmp_path / "run" / name
    file.write_text(file.read_text().replace('"version": 3', '"version": 4'))
    assert "upgrade" in command("--resume").stderr


def test_a_folder_in_use_is_refused_and_left_alone(command, tmp_path):
    with RunFolder(tmp_path / "run").locked():
        refused = command("--resume")
        assert (refused.exit_code, "another process" in refused.stderr) == (1, True)
        assert list(contents(tmp_path / "run")) == [".lock"]
    assert command().exit_code == 0


def test_a_finished_run_needs_no_data_but_does_not_pass_for_one_on_more(tmp_path):
    for name in ("red", "blue"):
        paint(tmp_path / "photos" / "day" / name, name)
    recipes.run("folders", tmp_path / "run", data_dir=tmp_path / "photos", model="mlp", image_size=4, width=4)
    shutil.copytree(tmp_path / "photos" / "day", tmp_path / "photos" / "night")
    refused = call("run", "--resume", "--out", tmp_path / "run")
    assert (refused.exit_code, "night" in refused.stderr) == (1, True)
    shutil.rmtree(tmp_path / "photos")
    assert call("run", "--resume", "--out", tmp_path / "run").exit_code == 0
