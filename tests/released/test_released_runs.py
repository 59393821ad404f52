"""A release's run folders are reported, and its interrupted runs end as they would have."""

import json
import shutil

import pytest
import torch
from pin_continual import data_of, write_data
from releases import pinned, succeeds
from safetensors.torch import load_file

import growkit
from growkit import recipes


@pytest.fixture(scope="module")
def all_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def data(all_data, path):
    return data_of(path.name, all_data)


def read(folder):
    """The result, with its settings under the names that users write."""
    result = json.loads((folder / "result.json").read_text())
    if "reading" in result["config"]:
        result["config"]["threshold_mode"] = result["config"].pop("reading")
    return result


@pinned("runs/*")
def test_a_finished_run_is_reported_and_its_model_scores_the_same(path, data):
    model, result = growkit.load(path / "model.safetensors"), read(path)
    scores = [(model(x).argmax(1) == y).float().mean().item() for x, y in recipes.load_test_sets(path, data)]
    assert scores == pytest.approx(result["accuracy"][-1], abs=0.021)
    assert f"{result['aac']:.3f}" in succeeds("report", path)


def check_resumes(path, data, folder, *words):
    shutil.copytree(path, folder, ignore=shutil.ignore_patterns("result.json", "model.safetensors"))
    succeeds("run", *words, "--resume", "--out", folder, "--data-dir", data)

    result, expected = read(folder), read(path)
    assert expected.keys() <= result.keys()
    assert [key for key, value in expected["config"].items() if result["config"][key] != value] == [
        "data_dir"
    ]
    losses, old_losses = ([epoch["loss"] for epoch in run["epochs"]] for run in (result, expected))
    assert losses == pytest.approx(old_losses, rel=1e-3)
    assert result["accuracy"][-1] == pytest.approx(expected["accuracy"][-1], abs=0.021)
    weights, old_weights = (load_file(run / "model.safetensors") for run in (folder, path))
    # A principal direction has no sign.
    for key in (key for key in old_weights if not key.endswith("directions")):
        torch.testing.assert_close(weights[key], old_weights[key], rtol=1e-3, atol=1e-3)


@pinned("runs/*")
def test_an_interrupted_run_ends_as_it_would_have(path, data, tmp_path):
    check_resumes(path, data, tmp_path / "run")


@pinned("runs/ewc", "runs/adaptcl", "runs/routed")
def test_it_goes_on_from_its_toml_file_too(path, data, tmp_path):
    settings = {key: value for key, value in read(path)["config"].items() if value is not None}
    if settings["growth"] in ("none", "auto"):
        del settings["channels"]
    (tmp_path / "run.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    check_resumes(path, data, tmp_path / "run", tmp_path / "run.toml")
