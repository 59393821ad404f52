"""A list of steps is one growth."""

import copy

import pytest
import torch
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from support import same_state
from torch import nn

import growkit
from growkit import Deepen, Widen

IDS = {"input_ids": torch.arange(12).view(2, 6)}


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).eval()


def train(model, optimizer):
    optimizer.zero_grad()
    model(**IDS, labels=IDS["input_ids"]).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("name", ["grown.safetensors", "folder"])
def test_every_added_entry_is_marked_after_save_and_load(name, tmp_path):
    model = llama()
    grown = growkit.grow(model, IDS, [Deepen(blocks=1), Widen(channels=16), Deepen(blocks=1)])
    report = growkit.report(grown)
    assert report.layers == ["model.layers.2", "model.layers.3"]
    growkit.save(grown, tmp_path / name)
    loaded = growkit.load(tmp_path / name)
    torch.testing.assert_close(loaded(**IDS).logits, model(**IDS).logits)
    masks = growkit.new_entries(loaded)
    assert sum(mask.sum() for mask in masks.values()) == report.parameters_after - report.parameters_before
    for key, old in model.named_parameters():
        if old.ndim > 1:
            assert torch.equal(loaded.get_parameter(key)[~masks[key]], old.flatten())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_list_gives_what_its_steps_give_one_by_one(inplace, is_lazy, monkeypatch):
    if is_lazy:
        monkeypatch.setattr("growkit.pipeline.growth._LAZY_BYTES", 0)
        monkeypatch.setattr("growkit.trace.lazy.LARGE", 10)
    steps = [Widen(channels=8), Deepen(where="model.layers.0"), Widen(ratio=1.5)]
    results = []
    for calls in ([steps], steps):
        optimizer = torch.optim.AdamW((model := llama()).parameters())
        train(model, optimizer)
        for each in calls:
            model = growkit.grow(model, IDS, each, inplace=inplace, optimizer=optimizer)
        train(model, optimizer)
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def test_a_refusal_in_the_last_step_leaves_the_model_and_the_optimizer_as_they_were():
    optimizer = torch.optim.AdamW((model := llama()).parameters())
    train(model, optimizer)
    before, parameters = copy.deepcopy(model), list(model.parameters())
    steps = [Deepen(blocks=1), Widen(channels=8), Widen(channels=8, only="nowhere")]
    with pytest.raises(growkit.GrowkitError, match="no layer matches"):
        growkit.grow(model, IDS, steps, inplace=True, optimizer=optimizer)
    assert same_state(model.state_dict(), before.state_dict()) and model.config == before.config
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, parameters))


def test_an_average_goes_through_all_steps_and_computes_what_it_did():
    model = llama()
    average = copy.deepcopy(model).requires_grad_(False)
    for parameter in average.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    expected = average(**IDS).logits
    steps = [Widen(channels=8), Deepen(where="model.layers.0"), Widen(channels=8, init="split")]
    grown = growkit.grow(model, IDS, steps)
    ones = growkit.carry(grown, {name: torch.ones_like(p) for name, p in model.named_parameters()})
    assert all(torch.equal(ones[name] == 0, mask) for name, mask in growkit.new_entries(grown).items())
    torch.testing.assert_close(growkit.carry(grown, average)(**IDS).logits, expected)


def test_the_report_has_each_group_once_from_its_first_width_to_its_last():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    grown = growkit.grow(model, torch.randn(3, 4), [Widen(2), Widen(inputs=1), Widen(3, init="random")])
    report = growkit.report(grown)
    assert [(group.before, group.after) for group in report.groups if group.name == "0"] == [(8, 13)]
    assert not report.is_exact and "not exact" in str(report)


@pytest.mark.parametrize("steps", [[], None, [Widen], "widen", [Widen(2), 3]])
def test_other_things_than_steps_are_refused(steps):
    with pytest.raises(growkit.GrowkitError, match="steps must be a list"):
        growkit.grow(nn.Linear(2, 2), torch.randn(1, 2), steps)


def test_the_commands_patterns_name_the_layers_of_the_source(tmp_path):
    (model := llama(3)).save_pretrained(tmp_path / "old")
    flags = ["--where=model.layers.0", "-n8", "--no-native", "--skip=model.layers.1.mlp.up_proj"]
    done = CliRunner().invoke(command, ["expand", str(tmp_path / "old"), *flags, f"-o{tmp_path / 'new'}"])
    assert done.exit_code == 0, done.output
    layers = growkit.load(tmp_path / "new").model.layers
    assert [layer.mlp.up_proj.out_features for layer in layers] == [56, 56, 48, 56]
    assert torch.equal(layers[2].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)


def test_a_dry_run_gives_the_size_and_writes_nothing(tmp_path):
    llama().save_pretrained(tmp_path / "old")
    done = CliRunner().invoke(command, ["expand", str(tmp_path / "old"), "--blocks=1", "--dry-run"])
    size = 4 * sum(parameter.numel() for parameter in llama(3).parameters())
    assert f"would take {size / 1000:.1f} kB" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
