"""Checkpoints with an optimizer and averaged weights grow into ones that the same code resumes from."""

import argparse
import copy
import datetime
import json
import resource
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from schedule_support import IDS, llama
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


def grow_file(content, tmp_path, *options, status=0, model="Net"):
    """What the command writes for this content, and the model in it; or else its refusal."""
    torch.save(content, tmp_path / "last.pt")
    files = [tmp_path / "last.pt", "--model", f"{__file__}:{model}", "-o", tmp_path / "new.pt"]
    said = expand(*files, *(options or ("--where", "blocks.0", "-n", 4)), status=status)
    if status:
        assert [file.name for file in tmp_path.iterdir()] == ["last.pt"]
        return said
    return torch.load(tmp_path / "new.pt", weights_only=False), growkit.load(tmp_path / "new.pt", Net())


SCALE = nn.Parameter(torch.ones(2, 7))
LISTINGS = {
    "backwards": lambda m: [
        p for i in range(len(m.blocks))[::-1] for p in m.blocks[i].named_parameters(f"blocks.{i}")
    ],
    "kind by kind": lambda m: sorted(m.named_parameters(), key=lambda item: item[0].endswith("bias")),
    "under a wrapper": lambda m: [
        ("scale", SCALE),
        *m.head.named_parameters("net.head"),
        *m.blocks.named_parameters("net.blocks"),
    ],
    "by the part's own names": lambda m: list(m.blocks.named_parameters()),
    "beside a loss": lambda m: [*m.parameters(), SCALE],
    "behind a loss's group": lambda m: [{"params": [SCALE]}, {"params": list(m.parameters())}],
}


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("listing", LISTINGS.values(), ids=LISTINGS)
def test_each_state_is_where_the_same_code_looks_for_it(listing, in_python, tmp_path):
    def states(model, optimizer):
        named = (*model.named_parameters(), ("scale", SCALE))
        return {name: optimizer.state[p]["exp_avg"] for name, p in named if optimizer.state.get(p)}

    optimizer = torch.optim.Adam(listing(model := Net()))
    for parameter in (*model.parameters(), SCALE):
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    old = states(model, optimizer)
    if in_python:
        grown = growkit.deepen(model.eval(), X, where="blocks.0", optimizer=optimizer)
        state = optimizer.state_dict()
    else:
        content = {"model": model.state_dict(), "deep": [{"er": ([(optimizer.state_dict(),)],)}]}
        written, grown = grow_file(content, tmp_path, "--where", "blocks.0")
        state = written["deep"][0]["er"][0][0][0]
    fresh = torch.optim.Adam(listing(grown))
    if not in_python:
        assert state["param_groups"][0].get("param_names") == fresh.param_groups[0].get("param_names")
    fresh.load_state_dict(state)
    expected = {name.replace("blocks.1", "blocks.2"): value for name, value in old.items()}
    expected |= {
        name.replace("blocks.0", "blocks.1"): 0 * value for name, value in old.items() if "blocks.0" in name
    }
    torch.testing.assert_close(states(grown, fresh), expected)


def test_an_unnamed_optimizer_in_an_order_of_its_own_is_carried_only_where_that_is_certain(tmp_path):
    def make(model):
        return torch.optim.Adam(
            [*model.head.parameters(), *model.blocks.parameters(), *model.stem.parameters()]
        )

    train(model := Net(), optimizer := make(model))
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert "can't tell which" in grow_file(content, tmp_path, status=1)
    written, grown = grow_file(content, tmp_path, "-n", 4, "--dtype", "float64")
    (resumed := make(grown.float())).load_state_dict(written["optimizer"])
    assert torch.equal(
        resumed.state[grown.head.weight]["exp_avg"][:, :6], optimizer.state[model.head.weight]["exp_avg"]
    )
    train(grown, resumed)


def test_new_blocks_are_refused_for_an_optimizer_with_a_group_for_each(tmp_path):
    model = Net()
    groups = [{"params": list(block.named_parameters(f"blocks.{i}"))} for i, block in enumerate(model.blocks)]
    content = {"model": model.state_dict(), "optimizer": torch.optim.Adam(groups).state_dict()}
    assert "groups of their own" in grow_file(content, tmp_path, status=1)


def near(tensors):
    return {name: tensor.detach() + 0.01 * torch.randn_like(tensor) for name, tensor in tensors}


def trained_part(model):
    return [(name, parameter) for name, parameter in model.named_parameters() if not name.startswith("stem")]


SETS = {
    "some, under a prefix": lambda named: {f"ema.{name}": t for name, t in named.items()},
    "without dots": lambda named: {name.replace(".", ""): t for name, t in named.items()},
    "a part's own": lambda named: {
        name.removeprefix("blocks."): t for name, t in named.items() if "blocks" in name
    },
    "one block that moves": lambda named: {
        name[9:]: t for name, t in named.items() if name.startswith("blocks.1")
    },
    "some in a tuple": lambda named: tuple(named.values()),
}


@pytest.mark.parametrize("kind", SETS)
def test_an_average_of_some_weights_follows_them(kind, tmp_path):
    train(model := Net(), torch.optim.Adam(model.parameters(), 0.1))
    average = near(trained_part(model))
    written, grown = grow_file({"model": model.state_dict(), "kept": SETS[kind](average)}, tmp_path)
    carried = growkit.carry(grown, average, "weights")
    expected = {name: carried[name] for name, _ in trained_part(grown)}
    if kind == "one block that moves":
        expected = {name.replace(".2.", ".1."): t for name, t in expected.items() if "blocks.2" in name}
    torch.testing.assert_close(written["kept"], SETS[kind](expected))


def test_statistics_gain_zeros_and_another_model_stays(tmp_path):
    train(model := Net(), optimizer := torch.optim.Adam(model.parameters()))
    # Its layers have shapes that the model has too.
    critic = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 9))
    train(critic, other := torch.optim.Adam(critic.parameters()))
    rest = {"critic": critic.state_dict(), "noise": torch.randn(4, 5)}
    fisher = {name: parameter.grad.square() + 1 for name, parameter in model.named_parameters()}
    content = {
        "model": model.state_dict(),
        "fisher": fisher,
        "optimizers": (optimizer.state_dict(), other.state_dict()),
    }
    written, grown = grow_file(content | rest, tmp_path)
    torch.testing.assert_close({key: written[key] for key in rest}, rest)
    torch.testing.assert_close(written["optimizers"][1]["state"], other.state_dict()["state"])
    for name, is_new in growkit.new_entries(grown).items():
        assert torch.equal(written["fisher"][name] == 0, is_new)


UNKNOWN = {
    "holds masks": lambda model: {name: p > 0 for name, p in model.named_parameters()},
    "kept/7/slow has the size": lambda model: {7: {"slow": model.blocks[1].up.weight.detach().clone()}},
    "kept has the size": lambda model: nn.utils.parameters_to_vector(model.parameters()).detach(),
    "kept/a.weight has the size": lambda model: near([("a.weight", model.stem.weight), ("a.table", X)]),
}


@pytest.mark.parametrize("message", UNKNOWN)
def test_what_would_stay_at_the_old_size_is_refused(message, tmp_path):
    content = {"model": (model := Net()).state_dict(), "kept": UNKNOWN[message](model)}
    assert message in grow_file(content, tmp_path, status=1)


def test_a_scripts_arguments_build_the_grown_model(tmp_path):
    content = {
        "model": Net().state_dict(),
        "args": argparse.Namespace(width=6, depth=2, epochs=6),
        "tree": {"depth": 5},
    }
    written, _ = grow_file(content, tmp_path, "--blocks", 1, "-n", 4, "--only", "stem")
    assert vars(written["args"]) == {"width": 10, "depth": 3, "epochs": 6} and written["tree"] == {"depth": 5}


def test_a_full_disk_is_a_refusal(tmp_path, monkeypatch):
    def on_a_full_disk(content, file, save=torch.save):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            save(content, file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    torch.save({"model": Net().state_dict(), "log": torch.zeros(9000)}, tmp_path / "last.pt")
    monkeypatch.setattr(torch, "save", on_a_full_disk)
    said = expand(
        tmp_path / "last.pt", "--model", f"{__file__}:Net", "-n", 4, "-o", tmp_path / "new.pt", status=1
    )
    assert "can't write" in said and [file.name for file in tmp_path.iterdir()] == ["last.pt"]


class Tuned(lightning.LightningModule):
    def __init__(self, width=6, depth=2, slope=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.norm, self.last = Net(width, depth), nn.LayerNorm(3), nn.LeakyReLU(slope)

    def forward(self, x):
        return self.last(self.norm(self.net(x)))

    def training_step(self, batch):
        self.log("error", float(self.global_step))
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)


class StemLast(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.stem)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 0:
            self.unfreeze_and_add_param_group(module.net.stem, optimizer)


@pytest.mark.filterwarnings("ignore")
def test_lightning_goes_on_with_its_own_hyperparameters_callbacks_and_old_files(tmp_path):
    def fit(module, epochs, **options):
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "kept", monitor="error", mode="max")
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", callbacks=[keeper, StemLast()], **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(X, 4), **options)
        return Path(keeper.best_model_path)

    first = fit(module := Tuned(width=4, slope=0.5), 1)
    for source, target in ((first, "once.ckpt"), (tmp_path / "once.ckpt", "twice.ckpt")):
        options = ["--blocks", 1, "-n", 2, "--only", "net.stem"]
        expand(source, "--model", f"{__file__}:Tuned", *options, "-o", tmp_path / target)
    grown = Tuned.load_from_checkpoint(tmp_path / "twice.ckpt")
    assert dict(grown.hparams) == {"width": 8, "depth": 4, "slope": 0.5}
    torch.testing.assert_close(grown.eval()(X), module.eval()(X))
    assert (
        Tuned.load_from_checkpoint(fit(grown.train(), 2, ckpt_path=tmp_path / "twice.ckpt")).hparams.depth
        == 4
    )
    assert first.exists()


def test_a_checkpoint_that_lightning_would_open_as_another_function_is_refused(tmp_path):
    stored = {
        "hyper_parameters": {"depth": 2, "slope": 0.5},
        "pytorch-lightning_version": lightning.__version__,
    }
    content = {"state_dict": Tuned().state_dict(), **stored}
    assert "another function" in grow_file(content, tmp_path, "--blocks", 1, model="without_slope", status=1)


def without_slope():
    return Tuned()


def fit_llama(model, folder, steps, **options):
    rows = [{"input_ids": list(range(3, 9)), "labels": list(range(3, 9))}] * 8
    settings = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=1, weight_decay=0.1, use_cpu=True
    )
    (trainer := transformers.Trainer(model, settings, train_dataset=rows)).train(**options)
    return trainer.optimizer.state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [["--blocks", 1], ["-n", 8]])
def test_a_frozen_run_grows_again_and_resumes_frozen(options, tmp_path):
    def frozen(folder):
        growkit.freeze_old(model := transformers.AutoModelForCausalLM.from_pretrained(folder))
        model.lm_head.requires_grad_()
        return model

    growkit.save(growkit.deepen(llama(), IDS, where="model.layers.1"), tmp_path / "deep")
    fit_llama(frozen(tmp_path / "deep"), tmp_path, 1)
    new = tmp_path / "new"
    assert "call freeze_old again" in expand(tmp_path / "checkpoint-1", *options, "-o", new)
    state = fit_llama(model := frozen(new), tmp_path, 2, resume_from_checkpoint=new)
    assert state[model.lm_head.weight]["step"] == 2
    assert {p: s["exp_avg"].shape for p, s in state.items()} == {
        p: p.shape for p in model.parameters() if p.requires_grad
    }
