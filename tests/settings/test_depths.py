"""Whatever counts layers, or names them by their numbers, stays true when blocks are added."""

import pytest
import timm
import torch
import transformers
from checks import idle_parameters, output_difference, randomise
from support import mlp
from torch import nn

import growkit
from growkit.integrations.layer_fields import Meaning
from growkit.settings.layer_numbers import moved
from growkit.settings.periods import in_pattern, period_of

IDS = torch.arange(3, 11)[None]
X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "num_key_value_heads": 2}


def reopened(model, folder):
    """Through the stock loader, and through a file that replays the growth."""
    growkit.save(model, folder / "stock")
    growkit.save(model, folder / "own.safetensors")
    return type(model).from_pretrained(folder / "stock"), growkit.load(folder / "own.safetensors")


@pytest.mark.parametrize(
    ("value", "meaning", "expected"),
    [
        (1, Meaning.BLOCK, 2),
        ([[1, 7], [2, 0]], Meaning.BLOCK, [[2, 7], [3, 0]]),
        ((0, 2), Meaning.OUTPUT, (1, 4)),
        ([0, 1, 3], Meaning.COUNT, [0, 2, 5]),
        (-2, Meaning.COUNT, -3),
        (-2, Meaning.OUTPUT, -3),
        (28, Meaning.COUNT, 28),
        (1, Meaning.LAST, 2),
        (0, Meaning.LAST, 0),
        ([1, 2], Meaning.KIND, [2, 3, 4]),
    ],
)
def test_where_a_number_goes(value, meaning, expected):
    assert moved(value, meaning, [0, 0, 1, 2, 2]) == expected


@pytest.mark.parametrize(
    ("kinds", "period"), [("aaaa", 1), ("aabaabaa", 3), ("xababab", 2), ("abba", 1), ("aab", 1)]
)
def test_the_period_of_a_list(kinds, period):
    assert period_of(kinds) == period


@pytest.mark.parametrize("added", range(1, 11))
def test_new_blocks_continue_a_pattern(added):
    order = in_pattern([*range(8), *[7] * added], 3)
    assert len(order) == 8 + added and list(dict.fromkeys(order)) == list(range(8))
    assert all(old % 3 == place % 3 for place, old in enumerate(order))


@pytest.mark.parametrize(
    ("family", "settings", "options", "stated"),
    [
        (
            "Qwen3Moe",
            {"mlp_only_layers": [0, 3], **EXPERTS},
            {"where": ["model.layers.0", "model.layers.1"]},
            {"mlp_only_layers": [0, 1, 5]},
        ),
        (
            "Qwen3Moe",
            {"decoder_sparse_step": 2, **EXPERTS},
            {"blocks": 3},
            {"decoder_sparse_step": 2, "num_hidden_layers": 7},
        ),
        (
            "Cohere2",
            {"num_key_value_heads": 2},
            {"blocks": 2},
            {"layer_types": [*["sliding_attention"] * 3, "full_attention", *["sliding_attention"] * 2]},
        ),
        # Each block's scale depends on its index, so the old ones have to keep their places.
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, {"blocks": 2}, {"n_layer": 6}),
    ],
)
def test_stock_transformers_rebuilds_each_block_as_it_was(family, settings, options, stated, tmp_path):
    config = getattr(transformers, f"{family}Config")(**SIZES, num_hidden_layers=4, **settings)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config), IDS)
    for again in reopened(growkit.deepen(model, IDS, **options), tmp_path):
        assert {name: getattr(again.config, name) for name in stated} == stated
        assert output_difference(model, again, IDS) == 0


def test_a_backbone_gives_the_features_of_the_same_blocks(tmp_path):
    config = transformers.BeitConfig(
        **SIZES, num_hidden_layers=3, image_size=8, patch_size=4, out_indices=[1, 3], drop_path_rate=0.0
    )
    model = randomise(transformers.BeitBackbone(config), x := torch.randn(1, 3, 8, 8))
    deep = growkit.deepen(model, x, 3)
    for again in reopened(deep, tmp_path):
        assert (again.out_features, again.channels) == (["stage2", "stage6"], [8, 8])
        assert output_difference(model, again, x) == 0
    assert idle_parameters(deep, x) == []


def test_a_timm_feature_extractor_does_too():
    model = timm.create_model("test_vit", features_only=True, out_indices=(1, 3), depth=4, img_size=32).eval()
    deep = growkit.deepen(model, x := torch.randn(1, 3, 32, 32), 4)
    assert output_difference(model, deep, x) == 0 and idle_parameters(deep, x) == []
    assert deep.feature_info.module_name() == ["blocks.3", "blocks.7"]


def test_whispers_alignment_heads_stay_with_their_layers(tmp_path):
    heads = {
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "encoder_layers": 2,
        "decoder_layers": 2,
    }
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    sizes = {
        "d_model": 8,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "num_mel_bins": 4,
        "max_source_positions": 4,
    }
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=16, **heads, **tokens, **sizes)
    ).eval()
    model.generation_config = transformers.GenerationConfig(alignment_heads=[[0, 1], [1, 0]])
    example = {"input_features": torch.randn(1, 4, 8), "decoder_input_ids": IDS}
    deep = growkit.deepen(model, example, where=["model.decoder.layers.0", "model.encoder.layers.1"])
    assert model.generation_config.alignment_heads == [[0, 1], [1, 0]]
    for again in reopened(deep, tmp_path):
        assert again.generation_config.alignment_heads == [[0, 1], [2, 0]]


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp(4, 6, 4))

    def forward(self, x):
        return x + super().forward(x)


class Tapped(nn.Module):
    def __init__(self, hparams):
        super().__init__()
        self.hparams, self.blocks = hparams, nn.ModuleList(Block() for _ in range(hparams["n"]))
        self.picks, self.gains, self.relayers = hparams.get("picks", (0, 2)), [1.0] * hparams["n"], [7, 8, 9]

    def forward(self, x):
        found = []
        for index, (block, gain) in enumerate(zip(self.blocks, self.gains, strict=True)):
            x = x + gain * (block(x) - x)
            found += [x] * (index in self.picks)
        return found


def test_a_users_lists_follow_on_evidence_and_not_by_their_names(tmp_path):
    model = Tapped({"n": 3, "picks": (0, 2), "head_layers": 3})
    deep = growkit.deepen(model, X, where=["blocks.0", "blocks.2"])
    growkit.save(deep, tmp_path / "deep.safetensors")
    for again in (deep, growkit.load(tmp_path / "deep.safetensors", model)):
        assert (again.picks, len(again.gains), again.relayers) == ((1, 4), 5, [7, 8, 9])
        Tapped(again.hparams).load_state_dict(deep.state_dict())
        assert (list(again.hparams["picks"]), again.hparams["head_layers"]) == ([1, 4], 3)
    assert not growkit.report(deep).notes


def test_settings_that_would_rebuild_another_function_keep_their_count():
    deep = growkit.deepen(Tapped({"n": 3}), X, where="blocks.0")
    assert deep.hparams == {"n": 3} and "hparams can't state" in growkit.report(deep).notes[0]


def test_a_count_that_only_its_name_gives_away_is_reported():
    model = nn.Sequential(Block(), Block())
    model.num_layers = 2
    deep = growkit.deepen(model, X, 1)
    assert deep.num_layers == 3 and "guess from the name: num_layers" in str(growkit.report(deep))
