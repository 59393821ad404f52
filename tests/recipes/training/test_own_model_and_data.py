"""Runs on the user's own module, Datasets and method."""

import json
import random

import pytest
import torch
from growkit.recipes.training.configuration import methods
from growkit.recipes.training.trainer import Trainer
from run_support import call
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import growkit
from growkit import recipes

FOR_IMAGES = {"pre-dfkd", "grow", "lda", "ranpac", "nearest-mean"}
OWN_CODE = """
import torch
from torch import nn
from growkit import recipes

def tasks():
    centres = 3 * torch.randn(4, 6)
    def rows(classes, count):
        y = torch.tensor(classes).repeat(count)
        return torch.utils.data.TensorDataset(centres[y] + torch.randn(len(y), 6), y)
    return [(rows(classes, 32), rows(classes, 8)) for classes in ([0, 1], [2, 3])]

def net():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4))

class Damped(recipes.Method):
    name = "damped"

    class Settings(recipes.Config):
        damping: float = recipes.setting(0.5, "Damped: of the logits.")

    def loss(self, network, x, y):
        return self.task_loss(self.config.damping * recipes.logits(network, x), y)
"""


class Reader(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.words, self.read = nn.Embedding(81, 8), nn.GRU(8, 12, batch_first=True)
        self.head = nn.Linear(12, classes)

    def forward(self, input_ids, attention_mask):
        states = self.read(self.words(input_ids))[0] * attention_mask[..., None]
        return self.head(states.sum(1) / attention_mask.sum(1, keepdim=True))


class Sentences(list):
    """Of many lengths, as plain lists. Each is shuffled anew whenever it is read."""

    def __init__(self, classes, count):
        draw = random.Random(count)
        words = [
            (c, [20 * c + draw.randint(1, 20) for _ in range(draw.randint(4, 9))]) for c in classes * count
        ]
        super().__init__(words)

    def __getitem__(self, index):
        label, ids = super().__getitem__(index)
        return {"input_ids": random.sample(ids, len(ids)), "attention_mask": [1] * len(ids), "label": label}


TASKS = [(Sentences(classes, 24), Sentences(classes, 10)) for classes in ([0, 1], [2, 3])]


def run(out, model=Reader, **settings):
    return recipes.run(TASKS, out, model=model, **{"epochs": 3, "lr": 0.05, "batch_size": 12} | settings)


@pytest.mark.parametrize("method", sorted(methods().keys() - FOR_IMAGES))
def test_each_method_learns_sentences_with_the_users_module(method, tmp_path):
    torch.manual_seed(0)
    model = Reader()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    growth = {} if method == "adaptcl" else {"growth": "widen", "grow_after": 1}
    result = run(tmp_path, model, method=method, samples=24, **growth)
    assert result["accuracy"][0][0] > 0.8
    assert bool(result["growth"]) == bool(growth)
    assert result["aac"] > 0.8 or method not in ("joint", "sparsegrow-routed")
    torch.testing.assert_close(model.state_dict(), before)
    loaded = growkit.load(tmp_path / "model.safetensors", model)
    assert loaded(torch.ones(1, 3).long(), attention_mask=torch.ones(1, 3)).shape == (1, 4)


@pytest.mark.parametrize("method", ["er", "sparsegrow-routed"])
def test_a_stopped_run_ends_as_an_unbroken_one(method, tmp_path, monkeypatch):
    run(tmp_path / "whole", lambda: Reader(2), method=method)
    save = Trainer._save

    def stop_in_the_second_task(trainer):
        save(trainer)
        if len(trainer.record["epochs"]) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_save", stop_in_the_second_task)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", lambda: Reader(2), method=method)
    assert "give those again" in call("run", "--resume", "--out", tmp_path / "broken").stderr
    with pytest.raises(growkit.GrowkitError, match="not what the run"):
        recipes.run(TASKS[::-1], tmp_path / "broken", model=Reader(2), resume=True)
    recipes.run(TASKS, tmp_path / "broken", model=Reader(2), resume=True)
    whole, broken = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)


def test_the_command_takes_tasks_a_model_and_a_method_from_a_file(tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN_CODE)
    flags = ["--model", f"{file}:net", "--method", f"{file}:Damped", "--damping", 0.9, "--epochs", 2]
    try:
        done = call("run", f"{file}:tasks", *flags, "--seeds", 2, "--out", tmp_path / "runs")
        recipes.run(f"{file}:tasks", tmp_path / "runs/plain", model=f"{file}:net", method="sgd", epochs=2)
    finally:
        methods().pop("damped", None)
    assert "±" in done.output, done.stderr
    stored = (tmp_path / "runs/seed1/config.json").read_text()
    assert json.loads(stored)["config"].items() >= {"damping": 0.9, "preset": "scratch", "seed": 1}.items()
    assert str(tmp_path) not in stored
    assert "damping" not in (tmp_path / "runs/plain/config.json").read_text()
    assert all(word in call("report", tmp_path / "runs").output for word in ("damped", "sgd", "±"))


def test_a_sample_is_not_both_learned_and_scored(tmp_path):
    x, y = torch.randn(40, 3), torch.arange(40) % 2
    tasks = [(TensorDataset(x, y), TensorDataset(x[:10], y[:10]))]
    assert recipes.run(tasks, tmp_path, method="sgd", width=4)["copies_dropped"] == 10
    with pytest.raises(growkit.GrowkitError, match="your own datasets and transforms"):
        recipes.predict(tmp_path / "model.safetensors", [torch.rand(3, 8, 8)])


class Named(TensorDataset):
    def __init__(self, *classes):
        super().__init__(torch.randn(8, 3), torch.arange(8) % 2)
        self.classes = classes


@pytest.mark.parametrize(
    ("tasks", "settings", "message"),
    [
        ([Named()], {}, "a pair"),
        ([(DataLoader(Named()), Named())], {}, "got a DataLoader"),
        ([(TensorDataset(torch.randn(8, 3), torch.randn(8)),) * 2], {}, "one class number"),
        ([(Named(*names), Named(*names)) for names in ("ab", "cd")], {}, "one number to different classes"),
        (TASKS, {"model": Reader, "augment": "crop"}, "takes no augment"),
        (TASKS, {"model": Reader, "method": "pre-dfkd"}, "generates images"),
        (TASKS, {"model": Reader, "method": "lda"}, "recipes.learn"),
    ],
)
def test_what_cant_be_run_is_refused_and_leaves_nothing(tasks, settings, message, tmp_path):
    with pytest.raises(growkit.GrowkitError, match=message):
        recipes.run(tasks, tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
