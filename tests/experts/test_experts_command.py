"""`growkit expand --experts`, from folder to folder."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from expert_support import IDS, assert_same, tiny
from growkit.cli.main import growkit as command
from safetensors.torch import load_file

import growkit
from growkit.trace import lazy_stack


def expand(source, target, *flags):
    done = CliRunner().invoke(command, ["expand", str(source), "-o", str(target), *flags])
    assert done.exit_code == 0, done.output
    return " ".join(done.output.split())


def weights_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def test_shards_stream_one_expert_at_a_time_into_a_mixture_and_into_a_larger_one(tmp_path, monkeypatch):
    model, joined = tiny("Llama").bfloat16(), lazy_stack._joined
    model.save_pretrained(tmp_path / "dense", max_shard_size="4KB")

    def at_most_one_expert(shape, blocks):
        assert len(shape) < 3 or shape[0] == 1
        return joined(shape, blocks)

    with monkeypatch.context() as patch:
        patch.setattr(lazy_stack, "_joined", at_most_one_expert)
        printed = expand(tmp_path / "dense", tmp_path / "4", "--experts=4", "--top-k=2", "--slices=2")
        printed += expand(tmp_path / "4", tmp_path / "8", "--experts=8")
    assert "as a MixtralForCausalLM" in printed and "Active for each token" in printed
    assert "into memory" not in printed
    for steps, name in (
        ([growkit.Experts(4, slices=2)], "4"),
        ([growkit.Experts(4, slices=2), growkit.Experts(8)], "8"),
    ):
        growkit.grow(model, IDS, steps).save_pretrained(tmp_path / f"{name} in memory")
        streamed, expected = weights_in(tmp_path / name), weights_in(tmp_path / f"{name} in memory")
        assert "model.layers.1.block_sparse_moe.experts.3.w3.weight" in streamed
        torch.testing.assert_close(streamed, expected, atol=0, rtol=0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "8", dtype=torch.float32)
    assert_same(loaded, type(model).from_pretrained(tmp_path / "dense", dtype=torch.float32))
    assert (
        growkit.new_entries(loaded)["model.layers.0.mlp.gate.weight"].all(1).tolist()
        == [False] * 4 + [True] * 4
    )


@pytest.mark.parametrize(("family", "flags"), [("Granite", ["--blocks=1"]), ("Gemma", ["--channels=16"])])
def test_streamed_experts_combine_with_other_flags(family, flags, tmp_path):
    model = (
        tiny(family, head_dim=8, residual_multiplier=0.5) if family == "Granite" else tiny(family, head_dim=8)
    )
    model.save_pretrained(tmp_path / "dense", max_shard_size="8KB")
    assert "into memory" not in expand(tmp_path / "dense", tmp_path / "grown", "--experts=3", *flags)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "grown"), model)


def test_a_streamed_mixture_is_widened_and_deepened(tmp_path):
    (model := tiny("Mixtral", num_local_experts=3)).save_pretrained(tmp_path / "old", max_shard_size="16KB")
    assert "into memory" not in expand(tmp_path / "old", tmp_path / "new", "--channels=16", "--blocks=1")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new"), model)


def test_shards_of_a_model_with_no_mixture_class_give_a_folder_for_growkit(tmp_path):
    (model := tiny("Olmo")).save_pretrained(tmp_path / "dense", max_shard_size="8KB")
    assert "growkit.load" in expand(tmp_path / "dense", tmp_path / "grown", "--experts=3")
    assert_same(growkit.load(tmp_path / "grown"), model)


def test_a_trainer_resumes_from_a_checkpoint_that_got_experts(tmp_path):
    def trainer(model, steps):
        settings = {
            "max_steps": steps,
            "save_steps": 2,
            "report_to": [],
            "use_cpu": True,
            "weight_decay": 0.1,
        }
        arguments = transformers.TrainingArguments(tmp_path / "run", **settings, disable_tqdm=True)
        return transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": i, "labels": i} for i in IDS]
        )

    trainer(tiny("Qwen3", head_dim=4), 2).train()
    expand(tmp_path / "run" / "checkpoint-2", grown := tmp_path / "grown", "--experts=4")
    assert json.loads((grown / "config.json").read_text())["model_type"] == "qwen3_moe"
    model = transformers.AutoModelForCausalLM.from_pretrained(grown, output_router_logits=True)
    (resumed := trainer(model, 3)).train(resume_from_checkpoint=str(grown))
    block = model.model.layers[0].mlp
    assert [resumed.optimizer.state[p]["step"] for p in (block.experts.down_proj, block.gate.weight)] == [
        3,
        1,
    ]
