"""What users stored with a release opens and goes on, and what they wrote against it still runs."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from pinned_models import GROWTHS, interface, network, train
from safetensors.torch import load_file

import growkit


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/interface.json")), ids=lambda p: p.parent.name)
def release(request):
    return request.param.parent


@pytest.fixture
def results(release):
    return load_file(release / "results.safetensors")


def check_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def check_goes_on(model, x, expected, path):
    check_same(model(x), expected)
    growkit.save(wider := growkit.expand(model, x, 1, strict=True), path)
    assert wider[0].out_channels == model[0].out_channels + 1
    check_same(growkit.load(path, network())(x), expected)


@pytest.mark.parametrize("name", [*(f"{name}.safetensors" for name in GROWTHS), "chain"])
def test_each_kind_of_growth(name, release, results, tmp_path):
    x, expected = (results[f"{Path(name).stem}/{part}"] for part in ("input", "output"))
    check_goes_on(growkit.load(release / name, network()), x, expected, tmp_path / "wider.safetensors")


def test_a_pickled_model(release, results, tmp_path):
    model = torch.load(release / "chain.pickle", weights_only=False)
    assert growkit.report(model).strategy == "widen"
    check_goes_on(model, results["chain/input"], results["chain/output"], tmp_path / "wider.safetensors")


def test_16_bit_weights(release, results):
    model = growkit.load(release / "bfloat16.safetensors", network())
    assert model[0].weight.dtype == torch.bfloat16
    check_same(model.float()(results["chain/input"]), results["bfloat16/output"])


def test_a_carried_optimizer_trains_on(release, results):
    model = growkit.load(release / "training.safetensors", network())
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(torch.load(release / "optimizer.pt"))
    train(model, optimizer, results["training/input"])
    check_same(model(results["training/input"]), results["training/output"])


@pytest.mark.parametrize("name", ["native", "llama.safetensors", "not-native", "sharded"])
def test_language_models(name, release, results, tmp_path):
    check_same(growkit.load(release / name)(results["ids"]).logits, results["logits"])
    done = CliRunner().invoke(
        command, ["expand", str(release / name), "-n", "2", "-o", str(tmp_path / "new")]
    )
    assert done.exit_code == 0, done.output
    is_native = name != "not-native"
    load = transformers.AutoModelForCausalLM.from_pretrained if is_native else growkit.load
    check_same(load(tmp_path / "new")(results["ids"]).logits, results["logits"])


def test_every_name_argument_field_and_flag_is_still_there(release):
    then, now = json.loads((release / "interface.json").read_text()), json.loads(json.dumps(interface()))
    assert [name for name in then["names"] if not callable(getattr(growkit, name))] == []
    for name, arguments in then["arguments"].items():
        by_position = [argument for argument in arguments if argument[1] != "KEYWORD_ONLY"]
        assert now["arguments"][name][: len(by_position)] == by_position
        assert [argument for argument in arguments if argument not in now["arguments"][name]] == []
    for name, fields in then["fields"].items():
        assert now["fields"][name][: len(fields)] == fields
    for name, options in then["options"].items():
        assert {flag: now["options"][name].get(flag) for flag in options} == options
