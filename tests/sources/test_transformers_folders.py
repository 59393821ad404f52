"""What grows is what transformers' own loader makes of a folder, and nothing in the folder is lost."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.testing import assert_close

import growkit
from growkit import Deepen, Widen
from growkit.api.checkpoint import expand_source
from growkit.api.compare import compare_sources
from growkit.apply.tensors import _Filler
from growkit.progress import listening

IDS = torch.arange(3, 15).view(2, 6)
SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
OWN_CODE = """
import transformers
from .shifts import SHIFT

class ShiftedForCausalLM(transformers.Qwen2ForCausalLM):
    def forward(self, input_ids=None, **options):
        output = super().forward(input_ids, **options)
        output.logits = output.logits + SHIFT
        return output
"""


def qwen(kind=transformers.Qwen2ForCausalLM, **settings):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    return kind(transformers.Qwen2Config(**SIZES | heads | settings)).eval()


def edit(folder, **entries):
    settings = json.loads((folder / "config.json").read_text()) | entries
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))


def add_weights(folder, tensors):
    save_file(
        load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"}
    )


def grown(folder, step, output=None, **options):
    return expand_source(str(folder), [step], output, **options)


@pytest.fixture(params=["in memory", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
        monkeypatch.setattr("growkit.sources.opening.read_weights", None)


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (model := qwen()).save_pretrained(folder := tmp_path / "old")
    edit(folder, auto_map={"AutoModelForCausalLM": "shifted.ShiftedForCausalLM"})
    for name, text in {"shifted": OWN_CODE, "shifts": "SHIFT = 3", "train": "KEY = 'secret'"}.items():
        (folder / f"{name}.py").write_text(text)
    yield folder, model(IDS).logits
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_folders_code_runs_when_asked_and_goes_with_the_grown_model(with_code, monkeypatch):
    monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
    folder, stock = with_code
    with pytest.raises(growkit.GrowkitError, match="--trust-remote-code"):
        grown(folder, Widen(channels=8))
    assert not (folder.parent / "modules").exists()
    result = grown(folder, Widen(channels=8), trust_remote_code=True)
    assert sorted(file.name for file in result.path.glob("*.py")) == ["shifted.py", "shifts.py"]
    model = eval(f"transformers.{result.loader}")
    assert model.config.hidden_size == 24
    assert_close(model(IDS).logits, stock + 3)


def test_a_folders_code_can_be_declined_and_is_never_dropped_unasked(with_code, tmp_path):
    folder, stock = with_code
    with pytest.raises(growkit.GrowkitError, match="no room for its own code"):
        grown(folder, Deepen(blocks=1), tmp_path / "one.safetensors", trust_remote_code=True)
    path = grown(folder, Deepen(blocks=1), trust_remote_code=False).path
    assert not list(path.glob("*.py"))
    assert_close(growkit.load(path)(IDS).logits, stock)


def test_save_keeps_the_code_that_load_has_run(with_code, tmp_path):
    growkit.save(growkit.load(with_code[0], trust_remote_code=True), tmp_path / "new")
    assert_close(growkit.load(tmp_path / "new", trust_remote_code=True)(IDS).logits, with_code[1] + 3)


def test_a_saved_subclass_is_not_opened_as_its_base(tmp_path):
    class Qwen2ForCausalLM(transformers.Qwen2ForCausalLM):
        pass

    growkit.save(qwen(Qwen2ForCausalLM), tmp_path / "own")
    with pytest.raises(growkit.GrowkitError, match="class of your own"):
        growkit.load(tmp_path / "own")


def test_an_adapter_and_its_head_are_merged_without_rounding(tmp_path):
    peft = pytest.importorskip("peft")
    (base := qwen(transformers.Qwen2ForSequenceClassification).bfloat16()).save_pretrained(tmp_path / "old")
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="SEQ_CLS")
    tuned = peft.get_peft_model(base.float(), lora).eval()
    torch.nn.init.normal_(base.score.modules_to_save["default"].weight)
    tuned.save_pretrained(tmp_path / "old")
    path = grown(tmp_path / "old", Widen(channels=8)).path
    assert not list(path.glob("adapter*"))
    assert_close(type(base).from_pretrained(path)(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=0)
    qwen().save_pretrained(tmp_path / "old")
    with pytest.raises(growkit.GrowkitError, match="adapter"):
        growkit.load(tmp_path / "old")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (transformers.Qwen2ForSequenceClassification, {}),
        (transformers.Qwen2ForQuestionAnswering, {}),
        (transformers.Qwen2ForCausalLM, {"tie_word_embeddings": True}),
        (transformers.Qwen2Model, {"tie_word_embeddings": True}),
    ],
)
def test_the_weights_show_the_class_that_the_config_does_not_name(kind, settings, tmp_path):
    qwen(kind, **settings).save_pretrained(tmp_path)
    edit(tmp_path, architectures=None)
    assert type(growkit.load(tmp_path)) is kind


def test_each_tensor_keeps_its_dtype(tmp_path, either_way):
    model = qwen().half()
    torch.nn.init.normal_(model.model.embed_tokens.float().weight)
    model.model.norm.float()
    model.save_pretrained(tmp_path / "old")
    stored = load_file(grown(tmp_path / "old", Deepen(blocks=1)).path / "model.safetensors")
    assert_close({key: stored[key] for key in model.state_dict()}, model.state_dict(), atol=0, rtol=0)


def test_a_model_whose_mixed_dtypes_do_not_run_is_loaded_in_float32(tmp_path):
    model = qwen().bfloat16()
    torch.nn.init.normal_(model.lm_head.float().weight)
    model.save_pretrained(tmp_path)
    assert_close(growkit.load(tmp_path)(IDS).logits, model.float()(IDS).logits)


def test_weights_without_a_place_are_carried_along_or_the_growth_is_refused(tmp_path, either_way):
    qwen().save_pretrained(old := tmp_path / "old")
    edit(old, num_nextn_predict_layers=1)
    reward, draft = torch.randn(1, 16), torch.randn(16, 24)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    add_weights(old, {"reward.weight": reward, "model.layers.1.mlp.down_proj.weight": draft} | stale)
    stored = load_file(grown(old, Deepen(blocks=2)).path / "model.safetensors")
    assert_close([stored["reward.weight"], stored["model.layers.3.mlp.down_proj.weight"]], [reward, draft])
    assert not stale.keys() & stored.keys()
    with pytest.raises(growkit.GrowkitError, match=r"reward\.weight; pass --drop-unused"):
        grown(old, Widen(channels=8), tmp_path / "wide")
    result = grown(old, Widen(channels=8), tmp_path / "wide", drop_unused=True)
    assert "reward.weight" not in load_file(result.path / "model.safetensors")


def test_weights_without_a_place_pass_through_a_single_file(tmp_path):
    qwen().save_pretrained(old := tmp_path / "old")
    add_weights(old, {"reward.weight": (reward := torch.randn(1, 16))})
    file = grown(old, Deepen(blocks=1), tmp_path / "one.safetensors").path
    assert_close(load_file(grown(file, Deepen(blocks=1)).path / "model.safetensors")["reward.weight"], reward)


@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])
def test_verify_allows_for_the_rounding_that_took_place_and_no_more(family, tmp_path):
    gpt2 = transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_head=2, n_layer=1, bos_token_id=1, eos_token_id=1
    )
    model = qwen() if family == "Qwen2" else transformers.GPT2LMHeadModel(gpt2)
    model.bfloat16().save_pretrained(old := tmp_path / "old")
    new = expand_source(str(old), [Deepen(blocks=1), Widen(channels=8)], None).path
    assert (honest := compare_sources(old, new, None, ())).passes() and honest.unrounded
    key = "model.layers.0.mlp.down_proj.weight" if family == "Qwen2" else "transformer.h.0.mlp.c_proj.weight"
    add_weights(new, {key: load_file(new / "model.safetensors")[key] * 1.12})
    changed = compare_sources(old, new, None, ())
    assert changed.unrounded[0] > changed.unrounded[1] and not changed.passes()


def test_verify_compares_the_names_of_classes_and_tokens(tmp_path):
    model = qwen(transformers.Qwen2ForSequenceClassification)
    for name, labels in {"old": ["good", "bad"], "new": ["bad", "good"]}.items():
        model.config.id2label = dict(enumerate(labels))
        model.save_pretrained(tmp_path / name)
        words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(labels)}, "bad"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / name)
    assert compare_sources(tmp_path / "old", tmp_path / "new", None, ()).others == [
        "the names of the classes",
        "the ids of the tokens",
    ]


def test_outputs_of_a_language_model_that_have_no_tokens_are_named(tmp_path):
    qwen(output_attentions=True, attn_implementation="eager").save_pretrained(tmp_path / "old")
    assert "the new outputs have no tokens" in " ".join(
        grown(tmp_path / "old", Widen(outputs=2)).report.notes
    )


def test_streamed_blocks_are_proved_without_running_what_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
    (model := qwen().bfloat16()).save_pretrained(tmp_path / "old")
    stages = []
    with listening(lambda doing, *_: stages.append(doing)):
        path = grown(tmp_path / "old", Deepen(blocks=1)).path
    assert "Reading back" in stages and "Verifying the result" not in stages
    assert torch.equal(type(model).from_pretrained(path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("fault", ["config", "bytes"])
def test_a_fault_in_a_streamed_folder_is_caught(fault, tmp_path, monkeypatch):
    def spoiled(model, folder):
        if fault == "config":
            edit(folder, rms_norm_eps=0.1)
        else:
            add_weights(folder, {"model.norm.weight": torch.full((16,), 2.0)})

    monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
    monkeypatch.setattr("growkit.sources.sharded.write_generation_config", spoiled)
    qwen().save_pretrained(tmp_path / "old")
    with pytest.raises(growkit.GrowkitError, match=r"output changes|read back"):
        grown(tmp_path / "old", Deepen(blocks=1))
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_a_fault_in_a_fill_is_caught_in_a_streamed_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
    qwen().save_pretrained(tmp_path / "old")
    monkeypatch.setattr("growkit.steps._deepen_plan._filled", lambda old, _: torch.randn(old.shape))
    monkeypatch.setattr(_Filler, "fill", lambda self, *_: self.new.normal_())
    for step in (Deepen(blocks=1), Widen(channels=8)):
        with pytest.raises(growkit.GrowkitError, match=r"output changes|failed verification"):
            grown(tmp_path / "old", step)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("step", [Deepen(blocks=1), Widen(channels=8), growkit.Experts(4)], ids=type)
def test_a_dry_run_without_weights_foresees_the_real_one(step, tmp_path):
    (model := qwen()).save_pretrained(tmp_path / "old")
    real = grown(tmp_path / "old", step)
    (tmp_path / "old" / "model.safetensors").unlink()
    for source in (tmp_path / "old", tmp_path / "old" / "config.json"):
        dry = expand_source(str(source), [step], None, dry_run=True)
        assert (dry.size, dry.report.groups) == (real.size, real.report.groups)
        assert dry.report.parameters_before == model.num_parameters()
        assert "Not verified" in str(dry.report) and "exact" not in str(dry.report)


def test_a_streamed_growth_that_rounds_too_much_is_made_again_without(tmp_path, monkeypatch):
    monkeypatch.setattr("growkit.sources.sharded.STREAMED_BYTES", 0)
    monkeypatch.setattr("growkit.pipeline.growth.HALF_TOLERANCE", 1e-5)
    qwen().bfloat16().save_pretrained(tmp_path / "old")
    config = transformers.AutoConfig.from_pretrained(grown(tmp_path / "old", Widen(channels=8)).path)
    assert (config.hidden_size, config.intermediate_size) == (16, 32)
