"""A kind of growth that is written here, and nowhere else, takes part in the whole pipeline."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from safetensors.torch import save_file
from support import images, same_state, small_cnn
from torch import nn

import growkit
from growkit.pipeline.history import history_of
from growkit.steps import KINDS, Step


def _amplify(name, layer, args, output):
    return output * getattr(layer, name)


@dataclass(frozen=True)
class Gain(Step):
    """A learned factor after each linear layer."""

    kind = "gain"
    layers: tuple[str, ...]

    @classmethod
    def propose(cls, trial):
        return trial.prove(cls(tuple(n for n, m in trial.model.named_modules() if isinstance(m, nn.Linear))))

    def install(self, model, tensors):
        for layer in map(model.get_submodule, self.layers):
            layer.gain = nn.Parameter(layer.weight.new_ones(()))
            layer.register_forward_hook(partial(_amplify, "gain"))

    def added(self, model):
        return [f"{path}.gain" for path in self.layers]

    def describe(self):
        return f"Added a gain to {', '.join(self.layers)}"

    def encode(self):
        return {"layers": self.layers}

    @classmethod
    def decode(cls, data):
        return cls(tuple(data["layers"]))


del KINDS["gain"]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KINDS, "gain", Gain)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def test_it_plans_applies_carries_reports_saves_and_loads(tmp_path):
    model, x = small_cnn().eval(), images()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer, x)
    grown = growkit.expand(model, x, strategy="gain", optimizer=optimizer)
    assert torch.equal(grown(x), model(x))
    assert "Added a gain to 7" in str(growkit.report(grown))
    assert growkit.carry(grown, model.state_dict(), "weights").keys() == grown.state_dict().keys()
    assert [n for n, new in history_of(grown).steps[-1].new_entries(grown).items() if new.any()] == ["7.gain"]
    step(grown, optimizer, x)
    assert (grown[7].gain != 1, optimizer.state[grown[7].weight]["step"]) == (True, 2)
    growkit.save(wider := growkit.expand(grown, x, 2), tmp_path / "grown.safetensors")
    loaded = growkit.load(tmp_path / "grown.safetensors", small_cnn())
    assert same_state(loaded.state_dict(), wider.state_dict())
    assert torch.equal(loaded(x), wider(x))


def test_it_is_verified(monkeypatch):
    monkeypatch.setitem(globals(), "_amplify", lambda name, layer, args, output: 2 * output)
    with pytest.raises(growkit.GrowkitError, match="gain growth is not exact"):
        growkit.expand(small_cnn(), images(), strategy="gain")


def test_the_command_has_it(tmp_path):
    save_file(small_cnn().state_dict(), source := tmp_path / "model.safetensors")
    done = CliRunner().invoke(
        command, ["expand", str(source), "--model=support:small_cnn", "--strategy=gain"]
    )
    assert "Added a gain to 7" in done.output
