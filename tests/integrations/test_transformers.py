"""transformers models and folders, at tiny sizes."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from checks import dead_channels, output_difference, randomise
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from safetensors.torch import load_file
from sweep_transformers import tiny

import growkit
from growkit.couple.rules.table import RULES
from growkit.sources.examples import example_for


def trained(name):
    model = tiny(name)
    return randomise(model, example_for(model)), example_for(model)


def run(*arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GPT2LMHeadModel", {"n_embd": 80, "n_head": 5}),
        ("Qwen2ForCausalLM", {"hidden_size": 96, "num_key_value_heads": 3, "intermediate_size": 88}),
        ("GemmaForCausalLM", {"hidden_size": 64, "num_attention_heads": 6}),
        ("Olmo2ForCausalLM", {"num_attention_heads": 4, "intermediate_size": 88}),
        ("OPTForCausalLM", {"hidden_size": 80, "ffn_dim": 88}),
        ("MixtralForCausalLM", {"hidden_size": 72, "intermediate_size": 88}),
        ("BertForMaskedLM", {"hidden_size": 64, "intermediate_size": 88}),
        ("T5ForConditionalGeneration", {"num_heads": 5, "d_ff": 88}),
        ("ViTForImageClassification", {"hidden_size": 80, "num_attention_heads": 5}),
        ("WhisperForConditionalGeneration", {"encoder_ffn_dim": 88}),
    ],
)
def test_growth_that_the_config_can_state_reloads_in_stock_transformers(name, changes, tmp_path):
    model, example = trained(name)
    grown = growkit.expand(model, example, 8, strict=True)
    growkit.save(grown, tmp_path / "wide")
    config = json.loads((tmp_path / "wide" / "config.json").read_text())
    assert {key: config[key] for key in changes} == changes
    assert output_difference(model, type(model).from_pretrained(tmp_path / "wide"), example.fresh()) < 1e-5
    assert dead_channels(grown, example) == []


def test_a_sharded_folder_keeps_its_tokenizer_and_needs_no_growkit(tmp_path):
    model, example = trained("LlamaForCausalLM")
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(old := tmp_path / "llama.v1", max_shard_size="100KB")
    (old / "tokenizer.json").write_text("{}")
    assert "LlamaForCausalLM.from_pretrained" in run("expand", old, "-n", "8")
    new = tmp_path / "llama.v1-grown"
    assert (new / "tokenizer.json").read_text() == "{}"
    assert "same function" in run("verify", old, new)
    ids = example.kwargs["input_ids"][:, :-1]
    script = (
        "import sys; sys.modules['growkit'] = None; import torch, transformers;"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(new)!r});"
        f"print(model.config.hidden_size, model.generate(torch.tensor({ids.tolist()})).tolist())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == f"72 {model.generate(ids).tolist()}"


@pytest.mark.parametrize("options", [("-n", "8", "--no-native"), ("--strategy", "lateral")])
def test_other_growth_is_written_in_growkits_format(options, tmp_path):
    model, example = trained("BertForMaskedLM")
    model.save_pretrained(tmp_path / "bert")
    assert "growkit.load(" in run("expand", tmp_path / "bert", *options)
    with pytest.raises((OSError, ValueError)):
        type(model).from_pretrained(tmp_path / "bert-grown")
    run("expand", tmp_path / "bert-grown", "-n", "1", "--no-native", "-o", tmp_path / "twice")
    assert output_difference(model, growkit.load(tmp_path / "twice"), example) < 1e-5


def test_one_file_holds_a_model_with_its_config_of_today(tmp_path):
    model, example = trained("GPT2LMHeadModel")
    grown = growkit.expand(model, example, 8)
    grown.config.pad_token_id = 5
    growkit.save(grown, tmp_path / "wide.safetensors")
    loaded = growkit.load(tmp_path / "wide.safetensors")
    assert (loaded.config.pad_token_id, loaded.config.n_embd, model.config.n_embd) == (5, 80, 64)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert output_difference(grown, loaded, example) == 0


def test_more_labels_reach_the_config(tmp_path):
    model, example = trained("DistilBertForSequenceClassification")
    model.save_pretrained(tmp_path / "two")
    run("expand", tmp_path / "two", "--outputs", "3", "-o", tmp_path / "five")
    grown = type(model).from_pretrained(tmp_path / "five")
    assert grown(**example.kwargs, labels=torch.tensor([4])).loss.isfinite()
    assert "same function" in run("verify", tmp_path / "two", tmp_path / "five")


@pytest.mark.parametrize(
    ("options", "dtype"), [((), torch.bfloat16), (("--dtype", "float32"), torch.float32)]
)
def test_the_stored_dtype(options, dtype, tmp_path):
    trained("LlamaForCausalLM")[0].bfloat16().save_pretrained(tmp_path / "llama")
    run("expand", tmp_path / "llama", "-n", "8", *options)
    assert {t.dtype for t in load_file(tmp_path / "llama-grown" / "model.safetensors").values()} == {dtype}
    assert growkit.load(tmp_path / "llama-grown").dtype == dtype


def test_a_config_that_does_not_fit_its_weights(tmp_path):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    with pytest.raises(growkit.GrowkitError, match=r"missing: transformer\.h\.2"):
        growkit.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 1}))
    with pytest.raises(growkit.GrowkitError, match=r"transformer\.h\.1"):
        growkit.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "loads"),
    [({"n_embd": value}, False) for value in (None, "n/a", float("nan"), -1)]
    + [({"model_type": value}, True) for value in ("gpt2.", None, ["gpt2"])]
    + [({"architectures": value}, value == "GPT2LMHeadModel") for value in ("GPT2LMHeadModel", "GPT2", [3])],
    ids=str,
)
def test_a_mistyped_config_gives_the_right_model_or_a_refusal(change, loads, tmp_path):
    model = tiny("GPT2LMHeadModel")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    ids = torch.arange(5)[None]
    with nullcontext() if loads else pytest.raises(growkit.GrowkitError):
        assert torch.equal(growkit.load(tmp_path)(ids).logits, model.eval()(ids).logits)


def test_a_folder_is_never_written_over(tmp_path):
    (tmp_path / "notes.txt").write_text("precious")
    with pytest.raises(growkit.GrowkitError, match="exists"):
        growkit.save(tiny("GPT2LMHeadModel"), tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "PhiForCausalLM"])
def test_shards_are_widened_without_loading_the_model(name, dtype, tmp_path, monkeypatch):
    model, example = trained(name)
    model.to(dtype).save_pretrained(tmp_path / "old", max_shard_size="100KB")
    monkeypatch.setattr("growkit.sources.opening.read_weights", None)
    assert ("After rounding" in run("expand", tmp_path / "old", "-n", "8", "--dry-run")) == (
        dtype == torch.bfloat16
    )
    run("expand", tmp_path / "old", "-n", "8", "-o", tmp_path / "new")
    old, new = (type(model).from_pretrained(tmp_path / folder) for folder in ("old", "new"))
    assert sorted(file.name for file in (tmp_path / "new").iterdir()) == sorted(
        file.name for file in (tmp_path / "old").iterdir()
    )
    assert (new.dtype, new.config.hidden_size > 64) == (dtype, True)
    assert output_difference(old.float(), new.float(), example) < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_growth_from_disk_gives_the_weights_of_growth_in_memory(name, dtype, tmp_path, monkeypatch):
    model = trained(name)[0]
    model.to(dtype).save_pretrained(tmp_path / "old", max_shard_size="100KB")
    model = type(model).from_pretrained(tmp_path / "old")
    assert "into memory" not in run("expand", tmp_path / "old", "-n", "8", "-o", tmp_path / "new")
    in_memory = growkit.expand(model, example_for(model), 8).state_dict()
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path / "new").state_dict(), in_memory, rtol=0, atol=0
    )


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_new_blocks_on_disk_need_no_pass_over_the_written_files(has_generation_config, tmp_path, monkeypatch):
    model, example = trained("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "old", max_shard_size="100KB")
    if not has_generation_config:
        (tmp_path / "old" / "generation_config.json").unlink()
    monkeypatch.setattr("growkit.pipeline.growth.Growth.confirm", None)
    run("expand", tmp_path / "old", "--blocks", "2", "-o", tmp_path / "new")
    assert output_difference(model, type(model).from_pretrained(tmp_path / "new"), example) < 1e-6


def test_growth_from_disk_follows_a_users_rule(tmp_path, monkeypatch):
    model = trained("LlamaForCausalLM")[0]
    model.save_pretrained(tmp_path / "old", max_shard_size="100KB")
    monkeypatch.setitem(RULES, activation := type(model.model.layers[0].mlp.act_fn), None)
    growkit.register_rule(activation)(lambda operation: None)  # It holds all that it touches.
    assert "into memory" not in run("expand", tmp_path / "old", "-n", "8", "-o", tmp_path / "new")
    config = type(model.config).from_pretrained(tmp_path / "new")
    assert (config.hidden_size, config.intermediate_size) == (72, 80)


def test_shards_whose_keys_transformers_renames_are_streamed_too(tmp_path):
    model, example = trained("MixtralForCausalLM")
    model.save_pretrained(tmp_path / "old", max_shard_size="100KB")
    assert "into memory" not in run("expand", tmp_path / "old", "-n", "8", "-o", tmp_path / "new")
    assert output_difference(model, type(model).from_pretrained(tmp_path / "new"), example) < 1e-5
