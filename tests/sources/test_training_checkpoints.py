"""Checkpoints with an optimizer and averaged weights grow into ones that the same code resumes from."""

import argparse
import copy
import datetime
import json
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from sweep_transformers import tiny
from torch import nn
from torch.optim.swa_utils import AveragedModel

import growkit

X = torch.linspace(-1, 1, 40).view(8, 5)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(width), nn.Linear(width, 9), nn.Linear(9, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, width=6, depth=2):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, width), nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def by_decay(model, exempt, order=list):
    named = order(model.named_parameters())
    return torch.optim.AdamW(
        [
            {
                "params": [p for n, p in named if exempt(n, p) == is_exempt],
                "weight_decay": 0.1 * (not is_exempt),
            }
            for is_exempt in (False, True)
        ]
    )


OPTIMIZERS = {
    "one group": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True),
    "named": lambda model: torch.optim.Adam(model.named_parameters()),
    "no decay on vectors": lambda model: by_decay(model, lambda n, p: p.ndim < 2),
    "no decay on biases": lambda model: by_decay(model, lambda n, p: n.endswith("bias")),
    "sorted": lambda model: by_decay(model, lambda n, p: p.ndim < 2, lambda named: sorted(named)),
    "factored": lambda model: transformers.Adafactor(model.parameters()),
}


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model.train()(X).square().sum().backward()
        optimizer.step()
    model.eval()


def expand(*arguments, status=0):
    result = CliRunner().invoke(command, ["expand", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize("blocks", [0, 2])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_state_is_that_of_growing_in_python(make, blocks, tmp_path):
    model = Net()
    optimizer, average = make(model), AveragedModel(model)
    train(model, optimizer)
    others = {"epoch": 3, "best": np.float32(0.5), "rng": np.arange(3), "at": datetime.date(2020, 1, 2)}
    others["args"] = argparse.Namespace(data=Path("photos"))
    stored = {"model": {f"module.{k}": t for k, t in model.state_dict().items()}, "ema": average.state_dict()}
    stored |= {"optimizer": optimizer.state_dict(), "shadow": [p.detach() for p in average.parameters()]}
    torch.save(stored | others, tmp_path / "last.pt")
    options = ["--model", f"{__file__}:Net", "-n", 4, *["--blocks", blocks] * bool(blocks)]
    assert "ends in .pt keeps them" in expand(tmp_path / "last.pt", *options)
    assert "1 optimizer(s) and 2 other set(s)" in expand(
        tmp_path / "last.pt", *options, "-o", tmp_path / "new.pt"
    )

    written, grown = (
        torch.load(tmp_path / "new.pt", weights_only=False),
        growkit.load(tmp_path / "new.pt", Net()),
    )
    assert {key: repr(written[key]) for key in others} == {key: repr(value) for key, value in others.items()}
    assert list(written["model"]) == [f"module.{key}" for key in grown.state_dict()]
    torch.testing.assert_close(grown(X), model(X))
    resumed, again = make(grown), AveragedModel(grown).eval()
    resumed.load_state_dict(written["optimizer"])
    again.load_state_dict(written["ema"])
    torch.testing.assert_close(again(X), average.eval()(X))
    torch.testing.assert_close(written["shadow"], list(again.parameters()))

    expected = growkit.deepen(model, X, blocks, optimizer=optimizer) if blocks else model
    expected = growkit.expand(expected, X, 4, optimizer=optimizer)
    for own, other in zip(grown.parameters(), expected.parameters(), strict=True):
        kept = {key: value for key, value in optimizer.state[other].items() if "growkit" not in key}
        torch.testing.assert_close(resumed.state[own], kept)
    train(grown, resumed)


def test_a_state_that_could_be_for_either_of_two_layers_is_refused(tmp_path):
    model = Net()
    train(model, optimizer := torch.optim.Adam(model.blocks[1].parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    options = [tmp_path / "last.pt", "--model", f"{__file__}:Net", "-n", 4, "-o", tmp_path / "new.pt"]
    assert "named_parameters" in expand(*options, "--only", "blocks.0.up", status=1)
    assert not (tmp_path / "new.pt").exists()
    expand(*options)
    grown = growkit.load(tmp_path / "new.pt", Net())
    resumed = torch.optim.Adam(grown.blocks[1].parameters())
    resumed.load_state_dict(torch.load(tmp_path / "new.pt")["optimizer"])
    train(grown, resumed)


def test_the_optimizer_of_another_model_and_bare_weights_are_refused(tmp_path):
    train(other := Net(7), optimizer := torch.optim.Adam(other.parameters()))
    options = [tmp_path / "last.pt", "--model", f"{__file__}:Net", "-n", 4, "-o", tmp_path / "new.pt"]
    torch.save({"model": Net().state_dict(), "optimizer": optimizer.state_dict()}, options[0])
    assert "does not fit" in expand(*options, status=1)
    torch.save(Net().state_dict(), options[0])
    assert "in .safetensors" in expand(*options, status=1)


class Module(lightning.LightningModule):
    def __init__(self, width=6, depth=2):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(width, depth)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes(tmp_path):
    def fit(module, epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(X, 4), **options)
        return trainer

    fit(module := Module(), 1).save_checkpoint(tmp_path / "last.ckpt")
    options = ["--model", f"{__file__}:Module", "-n", 4, "--blocks", 1, "--only", "net.stem"]
    expand(tmp_path / "last.ckpt", *options, "-o", tmp_path / "new.ckpt")
    grown = Module.load_from_checkpoint(tmp_path / "new.ckpt", map_location="cpu")
    assert dict(grown.hparams) == {"width": 10, "depth": 3}
    torch.testing.assert_close(grown.eval()(X), module.eval()(X))
    trainer = fit(grown.train(), 2, ckpt_path=tmp_path / "new.ckpt")
    assert trainer.global_step == trainer.optimizers[0].state[grown.net.stem.weight]["step"] == 4


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_resumes(tmp_path):
    def fit(model, steps, **options):
        settings = transformers.TrainingArguments(tmp_path, max_steps=steps, save_steps=2, use_cpu=True)
        trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}] * 8)
        trainer.train(**options)
        return trainer

    ids, model = list(range(3, 9)), tiny("LlamaForCausalLM")
    state = copy.deepcopy(fit(model, 2).optimizer.state[model.lm_head.weight])
    file = tmp_path / "checkpoint-2" / "trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"best_model_checkpoint": str(file.parent)}))
    new = tmp_path / "new"
    assert "left out" not in expand(file.parent, "-n", 32, "--blocks", 1, "-o", new)
    grown = transformers.AutoModelForCausalLM.from_pretrained(new)
    averages = [s["exp_avg"] for s in torch.load(new / "optimizer.pt")["state"].values()]
    assert any(a.shape == (96, 96) and torch.equal(a[:, :64], state["exp_avg"]) for a in averages)
    trainer = fit(grown, 3, resume_from_checkpoint=new)
    assert trainer.optimizer.state[grown.lm_head.weight]["step"] == 3
    assert trainer.optimizer.state[grown.model.layers[2].mlp.up_proj.weight]["step"] == 3
    assert trainer.state.best_model_checkpoint is None
