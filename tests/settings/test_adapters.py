"""peft's adapters through a growth."""

import copy
import pickle

import pytest
import torch
import transformers
from checks import output_difference

import growkit

peft = pytest.importorskip("peft")
IDS = torch.arange(3, 11)[None]
pytestmark = pytest.mark.filterwarnings("ignore")


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=3)).eval()


def adapted(model, **settings):
    settings = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"layers_to_transform": [0, 2]},
        {"target_modules": r".*\.[12]\.mlp\.up_proj"},
        {"rank_pattern": {"layers.1.self_attn.v_proj": 3}, "alpha_pattern": {r"2\..*": 40}},
    ],
    ids=["layers", "targets", "patterns"],
)
def test_the_config_of_an_adapter_follows_its_layers(settings, tmp_path):
    model = adapted(llama(), **settings)
    before = copy.deepcopy(model.peft_config)
    deep = growkit.deepen(model, {"input_ids": IDS}, where="base_model.model.model.layers.0")
    deep.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(deep.unload(), tmp_path)
    assert output_difference(model, again, IDS) < 1e-6 and model.peft_config == before


def test_an_adapter_from_before_two_growths_lands_on_its_own_blocks(tmp_path):
    (tuned := adapted(llama())).save_pretrained(tmp_path / "old")
    deep = growkit.deepen(growkit.deepen(llama(), IDS, where="model.layers.1"), IDS, where="model.layers.0")
    assert b"growkit.integrations" not in pickle.dumps(deep)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(deep), tmp_path / "old")
    assert output_difference(tuned, again, IDS) < 1e-6
    # One that was made for the first blocks of the deeper model stays where it is.
    (later := adapted(copy.deepcopy(deep), layers_to_transform=[0, 1, 2])).save_pretrained(tmp_path / "new")
    assert output_difference(later, peft.PeftModel.from_pretrained(deep, tmp_path / "new"), IDS) < 1e-6


def test_widening_keeps_the_rank(tmp_path):
    model = adapted(llama(), target_modules=["v_proj", "embed_tokens"])
    wide = growkit.expand(model, {"input_ids": IDS}, channels=4)
    wide.save_pretrained(tmp_path, save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(wide.unload(), tmp_path)
    assert again.config.intermediate_size == 12 and output_difference(model, again, IDS) < 1e-5
