"""A run's model keeps its classes and preprocessing through growth."""

from pathlib import Path

import pytest
from photo_support import photograph
from run_support import call
from torch import nn

import growkit
from growkit import recipes


def labels(model, top=9):
    return [row.label for row in recipes.predict(model, "photos/task/lime/0.png", top=top)]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photograph(Path("photos/task"), ["lime", "plum"], 6)


def test_through_python_and_with_new_classes():
    recipes.run("folders", "run", data_dir="photos", method="sgd", model="mlp", width=8, image_size=4)
    model, ((x, _),) = growkit.load("run/model.safetensors"), recipes.load_test_sets("run")
    growkit.save(growkit.expand(growkit.expand(model, x, channels=2), x, outputs=1), "a.safetensors")
    assert labels("a.safetensors") == ["lime", "plum"]
    assert call("expand", "a.safetensors", "--labels", "fig", "-o", "b.safetensors").exit_code == 0
    assert sorted(labels("b.safetensors")) == ["LABEL_2", "fig", "lime", "plum"]

    model.fc = nn.Linear(8, 5)
    growkit.save(model, "other head.safetensors")
    with pytest.raises(growkit.GrowkitError, match="names no classes"):
        labels("other head.safetensors")


def test_into_a_folder_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("start")
    recipes.run("folders", "run", data_dir="photos", method="sgd", model="start", image_size=8, epochs=1)
    assert call("expand", "run/model.safetensors", "--blocks", 1, "-o", "deeper").exit_code == 0
    assert Path("deeper/config.json").exists()
    assert labels("deeper") == labels("run/model.safetensors")
