"""A kind of growth that is written here, and nowhere else, takes part in the whole pipeline."""

from typing import Annotated

import pytest
import torch
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from pydantic import Field
from safetensors.torch import save_file
from support import same_state
from torch import nn

import growkit
from growkit.plan.change import Change
from growkit.steps import PLANS, STEPS, Plan, Step


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 6), nn.Linear(6, 3)
        self.blocks = nn.Sequential(*(Block(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(2)))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class GainedNet(Net):
    def forward(self, x):
        return super().forward(x) * self.gains.prod()


class GainsPlan(Plan):
    kind = "gains"
    count: int

    def record(self):
        return Change(added={"gains": None})

    def install(self, model, tensors):
        model.__class__ = GainedNet
        model.gains = nn.Parameter(model.head.weight.new_ones(self.count))

    def describe(self, layers):
        return f"Added {self.count} gains"


class Gains(Step):
    kind = "gains"
    amounts = ("gains",)
    gains: Annotated[int, Field(ge=1, description="Learned factors for the output.")]

    def prove(self, trial):
        return trial.prove(GainsPlan(count=self.gains))


del STEPS["gains"], PLANS["gains"]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(STEPS, "gains", Gains)
    monkeypatch.setitem(PLANS, "gains", GainsPlan)


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def test_it_composes_with_the_others_and_is_carried_reported_saved_and_loaded(tmp_path):
    model, x = Net().eval(), torch.randn(5, 4)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, x)
    steps = [growkit.Deepen(blocks=1), Gains(2), growkit.Widen(channels=3)]
    grown = growkit.grow(model, x, steps, optimizer=optimizer)
    assert (type(model), type(grown)) == (Net, GainedNet)
    torch.testing.assert_close(grown(x), model(x))
    assert "Added 2 gains" in str(growkit.report(grown))
    assert growkit.carry(grown, model.state_dict(), "weights").keys() == grown.state_dict().keys()
    train(grown, optimizer, x)
    assert (grown.gains != 1).all() and optimizer.state[grown.head.weight]["step"] == 2
    growkit.save(grown, tmp_path / "grown.safetensors")
    loaded = growkit.load(tmp_path / "grown.safetensors", Net())
    assert type(loaded) is GainedNet and same_state(loaded.state_dict(), grown.state_dict())
    assert growkit.new_entries(loaded)["gains"].all()


def test_it_is_verified_and_a_refusal_puts_the_class_back(monkeypatch):
    monkeypatch.setattr(GainedNet, "forward", lambda self, x: 2 * Net.forward(self, x))
    with pytest.raises(growkit.GrowkitError, match="gains growth is not exact"):
        growkit.grow(model := Net(), torch.randn(5, 4), [growkit.Widen(2), Gains(1)], inplace=True)
    assert type(model) is Net and model.stem.out_features == 6


def test_its_option_is_checked():
    with pytest.raises(growkit.GrowkitError, match="gains must be at least 1"):
        Gains(0)


def test_the_command_has_its_flag(tmp_path):
    save_file(Net().state_dict(), source := tmp_path / "model.safetensors")
    flags = [f"--model={__file__}:Net", "--input-shape=2,4", "--gains=3", "--blocks=1"]
    done = CliRunner().invoke(command, ["expand", str(source), *flags])
    assert "Added 3 gains" in done.output and "Added 1 block" in done.output
    assert "Learned factors" in CliRunner().invoke(command, ["expand", "--help"]).output
