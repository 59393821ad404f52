"""Configs, hparams and the other sizes that a model only declares."""

from dataclasses import dataclass

import pytest
import timm
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from support import Net, conv, images, mlp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import growkit

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def notes(model):
    return " ".join(growkit.report(model).notes)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_a_timm_model_describes_its_new_widths(name, tmp_path):
    x = images(side=160 if "vit" in name else 64, batch=2)
    grown = growkit.expand(timm.create_model(name, num_classes=7).eval(), x, channels=8)
    growkit.save(grown, tmp_path / "m.safetensors")
    for model in (grown, growkit.load(tmp_path / "m.safetensors")):
        stages = model.forward_intermediates(x, intermediates_only=True)
        assert [entry["num_chs"] for entry in model.feature_info] == [stage.shape[1] for stage in stages]
        assert model.num_features == model.forward_features(x).shape[-1 if "vit" in name else 1]
        model.reset_classifier(5)
        assert model(x).shape == (2, 5)


def test_a_feature_extractor_inside_a_model_keeps_its_channels_true():
    backbone = timm.create_model("test_resnet", features_only=True, out_indices=(1, 2))
    head = conv(backbone.feature_info.channels()[-1], 2)
    model, x = (
        Net(lambda m, x: m.head(m.backbone(x)[-1]), backbone=backbone, head=head).eval(),
        images(side=32),
    )
    before = backbone.feature_info.channels()
    grown = growkit.expand(model, x, channels=8).backbone
    assert grown.feature_info.channels() == [stage.shape[1] for stage in grown(x)] != before
    assert backbone.feature_info.channels() == before


def test_of_equal_widths_an_attribute_follows_the_one_that_it_names():
    body = mlp(8, 8, 8)
    body.in_features = body.hidden_dim = body.out_channels = body.image_width = 8
    grown = growkit.expand(nn.Sequential(body, nn.Linear(8, 2)), torch.randn(4, 8), channels=3, only="0.2")[0]
    assert (grown.in_features, grown.hidden_dim, grown.out_channels, grown.image_width) == (8, 8, 11, 8)


def test_an_encoder_inside_a_model_reloads_from_its_config(tmp_path):
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=30, intermediate_size=24, **TINY))
    layers = {"config": encoder.config, "encoder": encoder, "head": mlp(16, 5, 2)}
    model, ids = (
        Net(lambda m, ids: m.head(m.encoder(ids).pooler_output), **layers).eval(),
        torch.randint(30, (2, 5)),
    )
    grown = growkit.expand(model, ids, channels=8)
    assert (grown.config.intermediate_size, grown.head[0].out_features) == (32, 13)
    grown.encoder.save_pretrained(tmp_path)
    grown.encoder = transformers.BertModel.from_pretrained(tmp_path)
    assert_close(grown(ids), model(ids), **CLOSE)
    assert "from_pretrained" in notes(growkit.expand(model, ids, channels=8, native=False))
    assert "from_pretrained" in notes(growkit.expand(model, ids, strategy="lateral"))


def test_a_width_that_a_config_gives_as_a_ratio_follows_the_stream(tmp_path):
    config = transformers.Dinov2Config(image_size=16, patch_size=8, **TINY)
    model, x = transformers.Dinov2ForImageClassification(config).eval(), images(side=16)
    grown = growkit.expand(model, x, channels=8, only="dinov2.encoder.layer.0.mlp.fc1")
    grown.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(x).logits, model(x).logits, **CLOSE)
    assert grown.config.mlp_ratio * grown.config.hidden_size > 64


class Published(nn.Sequential, PyTorchModelHubMixin):
    def __init__(self, width=6, outputs=2):
        super().__init__(*mlp(3, width, 2 * width, outputs))


def test_a_model_with_the_hub_mixin_reloads(tmp_path):
    grown = growkit.expand(model := Published(), x := torch.randn(4, 3), channels=3, outputs=1)
    grown.save_pretrained(tmp_path)
    again = Published.from_pretrained(tmp_path)
    assert (again[0].out_features, again[4].out_features) == (9, 3)
    assert_close(again(x)[:, :2], model(x), **CLOSE)


def test_a_diffusers_model_reloads(tmp_path):
    kind = pytest.importorskip("diffusers").AutoencoderKL
    model, x = (
        kind(block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False).eval(),
        images(),
    )
    grown = growkit.expand(model, x, channels=4)
    assert grown.config.block_out_channels[0] == grown.config["block_out_channels"][0] > 8
    grown.save_pretrained(tmp_path)
    assert_close(kind.from_pretrained(tmp_path)(x).sample, model(x).sample, **CLOSE)


@dataclass
class Sizes:
    width: int = 4
    depth: int = 4


class Configured(nn.Sequential):
    def __init__(self, config):
        width = config["width"] if isinstance(config, dict) else config.width
        super().__init__(*mlp(3, width, 4 * width, 2))
        self.config = config


@pytest.mark.parametrize("config", [Sizes(), {"width": 4, "depth": 4}], ids=["object", "dictionary"])
def test_a_users_config_is_updated_or_said_to_be_stale(config):
    model, x = Configured(config), torch.randn(4, 3)
    grown = growkit.expand(model, x, ratio=2)
    assert grown.config == type(config)(width=8, depth=4) != config
    Configured(grown.config).load_state_dict(grown.state_dict())
    assert not notes(grown)
    uneven = growkit.expand(model, x, channels=3)
    assert uneven.config == config
    assert "config can't state" in notes(uneven)


def test_lightning_rebuilds_a_grown_module_from_its_hparams():
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self, hidden, patience):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp(3, hidden, 2)

        def forward(self, x):
            return self.net(x)

    grown = growkit.expand(model := Module(6, 6), torch.randn(4, 3), channels=3)
    assert dict(grown.hparams) == dict(grown.hparams_initial) == {"hidden": 9, "patience": 6}
    assert model.hparams.hidden == 6


class Babbler(nn.Module):
    """`sample` makes its state from `n`, and stops at `steps`, which only happens to be as large."""

    def __init__(self, n, steps):
        super().__init__()
        self.n, self.steps, self.time_units = n, steps, 6
        self.embed = nn.Embedding(9, n)
        self.cell = nn.GRU(n, n, batch_first=True)
        self.head = nn.Linear(n, 9)

    def forward(self, ids):
        return self.head(self.cell(self.embed(ids))[0])

    def sample(self, start, count):
        state, ids = torch.zeros(1, 1, self.n), [start]
        for _ in range(min(count, self.steps)):
            output, state = self.cell(self.embed(torch.tensor([ids[-1:]])), state)
            ids.append(int(self.head(output).argmax()))
        return ids


def test_a_stored_width_of_any_name_follows_the_layers_that_were_made_from_it():
    model = Babbler(6, 6).eval()
    grown = growkit.expand(model, torch.randint(9, (2, 5)), channels=4)
    assert (grown.n, grown.steps) == (10, 6) and grown.sample(3, 9) == model.sample(3, 9)
    assert notes(grown) == "changed on a guess from the name: time_units"


def test_a_config_is_solved_where_no_layer_has_its_very_number():
    class Doubled(nn.Sequential):
        def __init__(self, config):
            super().__init__(*mlp(3, 2 * config.width, 2))
            self.config = config

    assert growkit.expand(Doubled(Sizes()), torch.randn(4, 3), channels=4).config == Sizes(6, 4)


def test_a_config_whose_numbers_go_into_a_buffer_is_not_restated():
    class Scaled(Configured):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scale", torch.tensor(config.width**-0.5), persistent=False)

    grown = growkit.expand(Scaled(Sizes()), torch.randn(4, 3), ratio=2)
    assert grown.config == Sizes() and "config can't state" in notes(grown)


def test_the_report_names_what_servers_lose_and_gives_no_advice_that_fails():
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_key_value_heads": 2, "num_local_experts": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=9, **TINY | sizes))
    grown = growkit.expand(model, torch.randint(9, (2, 5)), channels=8)
    assert "264 is no longer a multiple of 256" in notes(grown) and "split over 2 GPUs" in notes(grown)
    assert "ratio=2" not in str(growkit.report(grown))


def test_a_config_binds_through_the_wrappers_of_its_blocks():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, intermediate_size=8, **TINY))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    grown = growkit.expand(model.eval(), ids := torch.randint(9, (2, 5)), channels=8)
    rebuilt = type(model)(grown.config).eval()
    rebuilt.load_state_dict(grown.state_dict())
    assert rebuilt.config.hidden_size > 16
    assert_close(rebuilt(ids).logits, model(ids).logits, **CLOSE)
