"""A run that starts from a model: its classes, its head and its normalisation."""

import pytest
import torch
from growkit.recipes.training.runs import configure, execute
from photo_support import own_model
from run_support import COLOURS, paint
from torchvision.models import squeezenet1_1

import growkit
from growkit import recipes


def photos(folder, *names):
    for name in names:
        paint(folder / "task" / name, name, 10)
    return folder


def test_a_runs_model_keeps_its_classes_size_and_scaling_in_the_next_run(tmp_path):
    first = {"data_dir": photos(tmp_path / "a", "red", "grey"), "model": "mlp", "width": 16, "image_size": 4}
    recipes.run("folders", tmp_path / "first", method="sgd", **first)
    (file := tmp_path / "alone.safetensors").write_bytes((tmp_path / "first/model.safetensors").read_bytes())
    second = {"data_dir": photos(tmp_path / "b", "blue", "red"), "model": file, "method": "sgd", "lr": 1e-9}
    config = configure({"scenario": "folders", **second}, tmp_path / "next", False)

    def interrupt(doing, done, total):
        if done > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute(config, tmp_path / "next", False, interrupt)
    assert execute(config, tmp_path / "next", True)["classes"] == ["grey", "red", "blue"]
    before, after = growkit.load(file), growkit.load(tmp_path / "next/model.safetensors")
    file.unlink()
    ((x, y),) = recipes.load_test_sets(tmp_path / "next")
    assert (x.shape[-1], y.unique().tolist()) == (4, [1, 2])
    torch.testing.assert_close(x[y == 1][0, :, 0, 0], torch.tensor(COLOURS["red"]) / 127.5 - 1)
    torch.testing.assert_close(after(x)[:, :2], before(x))


def test_a_pretrained_model_gets_its_own_normalisation(tmp_path):
    model = pytest.importorskip("timm").create_model("test_resnet")
    assert model.pretrained_cfg["mean"] == model.pretrained_cfg["std"] == (0.5, 0.5, 0.5)
    growkit.save(model, file := tmp_path / "net.safetensors")
    settings = {"data_dir": photos(tmp_path / "a", "red", "blue"), "image_size": 16, "epochs": 1}
    recipes.run("folders", tmp_path / "run", model=file, method="sgd", **settings)
    ((x, _),) = recipes.load_test_sets(tmp_path / "run")
    torch.testing.assert_close(x[0, :, 0, 0], torch.tensor(COLOURS["blue"]) / 127.5 - 1)


def test_a_new_head_learns_under_a_relu(tmp_path):
    growkit.save(squeezenet1_1(num_classes=3), file := tmp_path / "net.safetensors")
    settings = {"data_dir": photos(tmp_path / "a", "red", "blue"), "image_size": 32, "epochs": 2}
    recipes.run("folders", tmp_path / "run", model=file, method="sgd", **settings)
    assert growkit.load(tmp_path / "run/model.safetensors").classifier[1].weight.any()


@pytest.mark.parametrize("method", ["sparsegrow", "sparsegrow-routed"])
def test_a_pretrained_backbone_is_kept_whole_and_new_channels_learn(tmp_path, method):
    growkit.save(
        model := pytest.importorskip("timm").create_model("test_resnet"), file := tmp_path / "a.safetensors"
    )
    settings = {"data_dir": photos(tmp_path / "a", "red", "blue"), "image_size": 16, "epochs": 4}
    recipes.run("folders", tmp_path / "run", model=file, method=method, **settings)
    final = growkit.load(tmp_path / "run/model.safetensors")
    final = getattr(final, "network", final)
    for name, old in model.named_parameters():
        if old.ndim == 4:
            new = final.get_parameter(name)
            assert new.numel() > old.numel() and torch.isin(old, new).all(), name


def test_ones_own_network_trains_from_scratch_under_a_preset(tmp_path):
    growkit.save(own_model(), file := tmp_path / "own.safetensors")
    settings = {
        "data_dir": photos(tmp_path / "a", "red", "blue"),
        "image_size": 16,
        "epochs": 1,
        "growth": "none",
    }
    own = {"model": file, "architecture": "photo_support:own_model", "preset": "convolutional"}
    config = recipes.run("folders", tmp_path / "run", **own, **settings)["config"]
    usual = configure({"scenario": "folders", "model": "resnet18", **settings}, tmp_path, False).stored()
    assert {key for key in config if usual[key] != config[key]} == {
        "model",
        "architecture",
        "width",
        "data_dir",
    }
