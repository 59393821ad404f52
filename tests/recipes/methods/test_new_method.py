"""A method in one file, with a setting of its own: from its flag to a resumed run."""

import json

import pytest
import torch
from growkit.recipes.config.shared import Config, setting
from growkit.recipes.training.configuration import methods
from growkit.recipes.training.method import Method
from run_support import call
from safetensors.torch import load_file


@pytest.fixture
def anchored():
    class Anchored(Method):
        """After each step, move the weights back towards where the last task left them."""

        name = "anchored"
        steps_left = float("inf")

        class Settings(Config):
            pull: float = setting(0.5, "Anchored: the share of the way back.", high=1)

        def __init__(self, setup):
            super().__init__(setup)
            self.anchor = {}

        def after_step(self):
            for name, weight in self.anchor.items():
                self.model.get_parameter(name).detach().lerp_(weight, self.config.pull)
                Anchored.steps_left -= name == "fc.bias"
            if Anchored.steps_left < 0:
                raise KeyboardInterrupt

        def end_task(self, sample):
            self.anchor = {name: p.detach().clone() for name, p in self.model.named_parameters()}

        def state(self):
            return {f"anchor/{name}": weight for name, weight in self.anchor.items()}, {}

        def load_state(self, extras, notes):
            self.anchor = {k.removeprefix("anchor/"): t for k, t in extras.items() if k.startswith("anchor/")}

    yield Anchored
    del methods()["anchored"]


def test_a_new_method_needs_no_other_file(anchored, digits, tmp_path):
    def start(out, *flags):
        small = ("--tasks", 2, "--epochs", 2, "--width", 16, "--batch-size", 40, "--data-dir", digits)
        return call("run", "permuted-mnist", "--method", "anchored", *small, "--out", tmp_path / out, *flags)

    def result(out):
        return json.loads((tmp_path / out / "result.json").read_text())

    assert "the share of the way back" in call("run", "--help").output
    assert "pull must be within the limit of 1" in start("refused", "--pull", 2).stderr
    start("whole", "--pull", 0.01), start("rigid", "--pull", 1)
    assert result("whole")["config"]["pull"] == 0.01
    assert result("rigid")["accuracy"][0] == result("rigid")["accuracy"][1] != result("whole")["accuracy"][1]
    assert "anchored (pull 0.01)" in call("report", tmp_path).output

    anchored.steps_left = 15
    assert start("broken", "--pull", 0.01).exit_code == 1
    anchored.steps_left = 10
    assert "pull is 0.01 there" in call("run", "--resume", "--out", tmp_path / "broken", "--pull", 0.2).stderr
    assert call("run", "--resume", "--out", tmp_path / "broken").exit_code == 0
    whole, resumed = (load_file(tmp_path / out / "model.safetensors") for out in ("whole", "broken"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
