"""Release 0.1's runs, names and flags all still work. tools/pin_continual.py made the files."""

import json
import shutil

import pytest
import torch
from pin_continual import RUNS, RUNS_FOLDER, surface
from run_support import call
from safetensors.torch import load_file

import growkit
from growkit import recipes

NAMES = json.loads((RUNS_FOLDER / "names.json").read_text())


def read(folder):
    return json.loads((folder / "result.json").read_text())


def succeeds(*words):
    done = call(*words)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_reported_and_its_model_scores_the_same(name, digits):
    folder = RUNS_FOLDER / name
    model, result = growkit.load(folder / "model.safetensors"), read(folder)
    tests = recipes.load_test_sets(folder, digits)
    scores = [(model(x).argmax(1) == y).float().mean().item() for x, y in tests]
    assert scores == pytest.approx(result["accuracy"][-1], abs=0.021)
    assert f"{result['aac']:.3f}" in succeeds("report", folder)


@pytest.mark.parametrize("way", ["--resume alone", "the same TOML file"])
@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_as_it_would_have(name, way, digits, tmp_path):
    folder, expected = shutil.copytree(RUNS_FOLDER / name, tmp_path / "run"), read(RUNS_FOLDER / name)
    for file in ("result.json", "model.safetensors"):
        (folder / file).unlink()
    settings = {key: value for key, value in expected["config"].items() if value is not None}
    if settings["growth"] in ("none", "auto"):
        del settings["channels"]
    (tmp_path / "run.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    source = [tmp_path / "run.toml"] if "TOML" in way else []
    succeeds("run", *source, "--resume", "--out", folder, "--data-dir", digits)

    result = read(folder)
    assert expected.keys() <= result.keys()
    assert expected["config"].items() - result["config"].items() == {("data_dir", "data")}
    losses, old_losses = ([epoch["loss"] for epoch in run["epochs"]] for run in (result, expected))
    assert losses == pytest.approx(old_losses, rel=1e-3)
    assert result["accuracy"][-1] == pytest.approx(expected["accuracy"][-1], abs=0.021)
    weights, old_weights = (load_file(path / "model.safetensors") for path in (folder, RUNS_FOLDER / name))
    # A principal direction has no sign.
    for key in (key for key in old_weights if not key.endswith("directions")):
        torch.testing.assert_close(weights[key], old_weights[key], rtol=1e-3, atol=1e-3)


def test_every_name_argument_default_and_flag_remains():
    today = {f"{owner}.{name}": about for owner, names in surface().items() for name, about in names.items()}
    assert NAMES.keys() - today.keys() == set()
    for name, old in NAMES.items():
        new = today[name]
        if isinstance(old, dict):
            assert old["type"] == new["type"] and set(old["choices"]) <= set(new["choices"]), name
        elif isinstance(old, list):
            positional = [argument for argument in old if argument[1] == "POSITIONAL_OR_KEYWORD"]
            assert new[: len(positional)] == positional and all(argument in new for argument in old), name
            assert all(argument in old or argument[2] or "VAR" in argument[1] for argument in new), name
        else:
            assert new == old, name
