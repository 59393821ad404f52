"""A transformers model becomes the mixture class that computes the same, and only such a one."""

import copy

import pytest
import torch
import transformers
from expert_support import IDS, assert_learns, assert_same, output, tiny, train
from support import same_state

import growkit
from growkit import Experts

pytestmark = pytest.mark.filterwarnings("ignore:the config of")
WINDOWS = {"use_sliding_window": True, "sliding_window": 500, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("Llama", {"tie_word_embeddings": True}, "Mixtral"),
        ("Llama", {"attention_bias": True}, "GraniteMoe"),
        ("Mistral", {"sliding_window": 4}, "Mixtral"),
        ("Phi3", {}, "Mixtral"),
        ("Gemma", {"head_dim": 8}, "Mixtral"),
        ("Qwen2", WINDOWS, "Qwen2Moe"),
        ("Qwen3", {"head_dim": 4}, "Qwen3Moe"),
        ("Olmo2", {}, "FlexOlmo"),
        ("Granite", {"residual_multiplier": 0.5}, "GraniteMoe"),
    ],
)
def test_each_family_opens_in_its_mixture_class_and_learns(family, settings, expected, tmp_path):
    model = tiny(family, **settings)
    growkit.save(growkit.grow(model, IDS, Experts(4)), tmp_path / "grown")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "grown")
    assert (type(model).__name__, type(loaded).__name__) == (f"{family}ForCausalLM", f"{expected}ForCausalLM")
    assert_same(loaded, model)
    assert loaded(IDS, labels=IDS, output_router_logits=True).loss > model(IDS, labels=IDS).loss + 0.01
    assert_learns(loaded)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Gemma2", {"head_dim": 8}),
        ("Gemma3Text", {"head_dim": 8}),
        # These have a mixture class's weights, and on a short example in eval mode its outputs too.
        ("Qwen3", {"head_dim": 4, **WINDOWS}),
        ("Ministral3", {"head_dim": 8}),
        ("Phi3", {"resid_pdrop": 0.1}),
    ],
)
def test_where_no_class_computes_the_same_the_layers_are_growkits(family, settings):
    model = tiny(family, "Model" if "Text" in family else "ForCausalLM", **settings)
    grown = growkit.grow(model, IDS, Experts(4))
    assert type(grown) is type(model) and "no stock mixture class" in str(growkit.report(grown))
    assert_same(grown, model)
    assert_learns(grown)


def test_a_scaled_embedding_is_untied_so_that_hidden_states_and_averages_stay():
    model = tiny("Gemma", head_dim=8).double()
    optimizer = train(model, steps=1)
    grown = growkit.grow(model, IDS, Experts(2), optimizer=optimizer)
    assert type(grown).__name__ == "MixtralForCausalLM" and not grown.config.tie_word_embeddings
    old, new = (each(IDS, output_hidden_states=True).hidden_states for each in (model, grown))
    torch.testing.assert_close(new, old, atol=1e-5, rtol=1e-5)
    assert same_state(growkit.carry(grown, model.state_dict(), "weights"), grown.state_dict())
    assert optimizer.state[grown.lm_head.weight]["step"] == 1


def test_widths_that_the_stock_kernel_does_not_take_get_growkits_layers():
    grown = growkit.grow(tiny("Llama").bfloat16(), IDS, Experts(8, slices=8))
    assert "multiples of 8, not 4" in " ".join(growkit.report(grown).notes)
    assert output(grown).isfinite().all()


def test_top_1_gets_a_router_that_can_learn():
    grown = growkit.grow(tiny("Llama"), IDS, Experts(2, top_k=1))
    assert "would get no gradient" in " ".join(growkit.report(grown).notes)
    assert_learns(grown)


def test_some_blocks_of_a_classifier_get_a_class_that_has_dense_blocks():
    model = tiny("Llama", "ForSequenceClassification", id2label={0: "no", 1: "yes", 2: "maybe"})
    grown = growkit.grow(model, IDS, Experts(4, only="*.layers.1"))
    assert type(grown).__name__ == "Qwen2MoeForSequenceClassification"
    assert (grown.config.mlp_only_layers, grown.config.id2label[2]) == ([0], "maybe")
    assert_same(grown, model)


def test_in_place_the_model_keeps_what_its_user_set_and_reports_its_routers():
    model, seen = tiny("Llama").train(), []
    before = model(IDS, output_hidden_states=True)
    model.generation_config.max_new_tokens = 3
    model.gradient_checkpointing_enable()
    model.model.norm.requires_grad_(False).register_forward_hook(lambda *_: seen.append(1))
    embedding = model.model.embed_tokens.weight
    assert growkit.grow(model, IDS, Experts(4), inplace=True) is model
    seen.clear()
    after = model(IDS, output_hidden_states=True, output_router_logits=True)
    torch.testing.assert_close(after.hidden_states, before.hidden_states)
    assert len(after.router_logits) == 2 and seen == [1] and model.model.embed_tokens.weight is embedding
    assert model.is_gradient_checkpointing and not model.model.norm.weight.requires_grad
    assert all(module.training for module in model.modules())
    assert model.eval().generate(IDS[:1]).shape == (1, 14)


def test_a_model_with_a_layer_of_the_users_keeps_its_class():
    model = tiny("Llama")
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    grown = growkit.grow(model, IDS, Experts(2))
    assert type(grown) is type(model)
    assert_same(grown, model)


def test_slices_cost_what_the_dense_model_does_and_no_rounding_mixes_them_up():
    model = tiny("Qwen3", head_dim=4).bfloat16()
    grown = growkit.grow(model, IDS, Experts(16, slices=4))
    report, x = growkit.report(grown), torch.randn(1, 4000, 16).bfloat16()
    assert (type(grown).__name__, grown.config.num_experts_per_tok) == ("Qwen3MoeForCausalLM", 4)
    assert report.active_parameters == report.parameters_before + 2 * 16 * 16
    old, new = (each.model.layers[0].mlp(x) for each in (model, grown))
    assert (new - old).abs().max() < 0.02 * old.abs().max()


def test_one_file_rebuilds_the_mixture_from_the_dense_class(tmp_path):
    model = tiny("Gemma", head_dim=8)
    grown = growkit.grow(model, IDS, [growkit.Deepen(1), Experts(4), growkit.Widen(16)])
    grown.config.router_aux_loss_coef = 0.5
    growkit.save(grown, file := tmp_path / "grown.safetensors")
    for loaded in (growkit.load(file), growkit.load(file, copy.deepcopy(model))):
        assert type(loaded) is type(grown) and same_state(loaded.state_dict(), grown.state_dict())
        assert output(loaded).equal(output(grown)) and loaded.config.router_aux_loss_coef == 0.5
