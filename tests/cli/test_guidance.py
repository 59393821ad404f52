"""Long work shows its progress, and a hold says what to do."""

import pytest
import torch
from click.testing import CliRunner
from growkit.cli import main, progress
from safetensors.torch import save_file
from torch import nn
from torchvision.models import squeezenet1_1

import growkit
from growkit.couple.holds import Cause, advice_for


@pytest.mark.parametrize(("quiet", "is_shown"), [(0, True), (3600, False)])
def test_a_growth_names_its_stages_once_it_has_taken_long(tmp_path, monkeypatch, quiet, is_shown):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    save_file(squeezenet1_1().state_dict(), file := tmp_path / "model.safetensors")
    options = ["--channels", "1", "--model", "squeezenet1_1", "--input-shape", "1,3,32,32"]
    result = CliRunner().invoke(main.growkit, ["expand", str(file), *options])
    assert result.exit_code == 0 and "Tracing" not in result.stdout
    assert ("Tracing\nRunning the original\nVerifying the growth\n" in result.stderr) == is_shown


class Literal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.last(self.second(self.first(x).view(-1, 6)).tanh())


def test_reports_and_refusals_say_how_to_free_a_group():
    model, x = Literal(), torch.randn(3, 4)
    assert "x.shape" in str(growkit.report(growkit.expand(model, x, 2)))
    with pytest.raises(growkit.GrowkitError, match=r"given a fixed size.*take sizes from x\.shape"):
        growkit.expand(model, x, 2, only="first")
    assert len({advice_for(cause.name.lower()) for cause in Cause}) == len(Cause)
