"""Growth into the shape of another model."""

import copy
import json
import math
import re

import pytest
import timm
import torch
import transformers
from checks import output_difference, randomise
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from support import same_state
from sweep_siblings import idle_weights
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.models.vision_transformer import VisionTransformer

import growkit
from growkit import Like

IDS = {"input_ids": torch.arange(2, 20).view(2, 9)}
SMALL = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def config(family="llama", **fields):
    return transformers.AutoConfig.for_model(family, **SMALL | fields)


def decoder(family="llama", **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(family, **fields)).eval()
    for weight in (p for p in model.parameters() if p.ndim == 2):
        nn.init.normal_(weight, std=min(weight.shape) ** -0.5)
    return randomise(model, IDS)


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("family", "own", "wanted"),
    [
        ("llama", {}, {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 3}),
        ("llama", {}, {"num_attention_heads": 8}),
        ("llama", {"num_key_value_heads": 4}, {"num_attention_heads": 8}),
        ("llama", {}, {"head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 4}),
        ("llama", {}, {"head_dim": 12}),
        ("llama", {"tie_word_embeddings": True}, {"tie_word_embeddings": False, "hidden_size": 40}),
        ("qwen3", {}, {"head_dim": 16, "hidden_size": 48}),
        ("gemma", {}, {"hidden_size": 48}),
        ("phi3", {}, {"head_dim": 16}),
    ],
)
def test_the_stock_loader_opens_the_targets_shape_with_the_sources_function(family, own, wanted, tmp_path):
    model, target = decoder(family, **own), decoder(family, **own | wanted)
    grown = growkit.grow(model, IDS, Like(target.config))
    growkit.save(grown, tmp_path / "folder")
    growkit.save(grown, tmp_path / "file.safetensors")
    longer = {"input_ids": torch.randint(40, (1, 30))}
    for loaded in (
        growkit.load(tmp_path / "file.safetensors"),
        type(model).from_pretrained(tmp_path / "folder"),
    ):
        assert shapes(loaded) == shapes(target)
        assert output_difference(model, loaded, longer) < 1e-5
    assert {name: getattr(loaded.config, name) for name in wanted} == wanted
    assert idle_weights(loaded, growkit.new_entries(grown), IDS) == []


def test_settings_of_the_function_stay_and_are_listed():
    rope = {"rope_type": "default", "rope_theta": 500.0}
    target = config(hidden_size=40, vocab_size=30, hidden_act="gelu", rope_parameters=rope)
    grown = growkit.grow(model := decoder(), IDS, Like(target))
    assert output_difference(model, grown, IDS) < 1e-5
    assert (grown.config.vocab_size, grown.config.hidden_act) == (40, "silu")
    assert all(
        word in str(growkit.report(grown).notes) for word in ("vocab_size", "hidden_act", "rope_theta")
    )


def test_a_larger_vocabulary_keeps_the_old_logits():
    grown = growkit.grow(
        model := decoder(tie_word_embeddings=True), IDS, Like(config(vocab_size=50, tie_word_embeddings=True))
    )
    assert grown.config.vocab_size == 50
    torch.testing.assert_close(grown(**IDS).logits[..., :40], model(**IDS).logits)


class Attention(nn.Module):
    def __init__(self, width, heads, eps):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, eps)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        scores = q @ k.mT / math.sqrt(k.size(-1))
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Own(nn.Module):
    def __init__(self, width, heads, depth, eps=1e-2, activation=nn.Tanh):
        super().__init__()
        self.width, self.stem, self.head = (
            width,
            nn.Linear(5, width),
            nn.Sequential(nn.Linear(width, 3), activation()),
        )
        self.blocks = nn.Sequential(*(Attention(width, heads, eps) for _ in range(depth)))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x) * self.width**0.5))


def vit(width, heads, depth):
    return timm.create_model(
        "vit_tiny_patch16_224", img_size=32, embed_dim=width, num_heads=heads, depth=depth
    )


@pytest.mark.parametrize(
    ("make", "own", "wanted", "shape"),
    [
        (Own, (8, 2, 2), (18, 3, 3), (2, 6, 5)),
        (Own, (8, 2, 2), (12, 3, 2, 1e-3), (2, 6, 5)),
        (vit, (16, 2, 2), (24, 3, 3), (2, 3, 32, 32)),
        (vit, (16, 2, 2), (24, 2, 2), (2, 3, 32, 32)),
        (
            lambda w, h: VisionTransformer(16, 8, 2, h, w, 2 * w, num_classes=4),
            (8, 2),
            (18, 3),
            (2, 3, 16, 16),
        ),
        (lambda d, w: ResNet(Bottleneck, [d, 2, 1, 1], 4, width_per_group=w), (2, 2), (3, 4), (2, 3, 32, 32)),
    ],
)
def test_the_result_loads_into_a_larger_instance(make, own, wanted, shape, tmp_path):
    model, target = randomise(make(*own), x := torch.randn(shape)), make(*wanted).eval()
    with torch.device("meta"):
        outline = make(*wanted)
    grown = growkit.grow(model, x, Like(outline))
    target.load_state_dict(grown.state_dict())
    growkit.save(grown, tmp_path / "grown.safetensors")
    for result in (grown, target, growkit.load(tmp_path / "grown.safetensors", make(*own))):
        assert output_difference(model, result, torch.randn(shape)) < 1e-4
    assert idle_weights(target, growkit.new_entries(grown), x) == []


def test_a_target_whose_code_computes_something_else_is_refused_and_both_stay_as_they_were():
    model, target = Own(8, 2, 2), Own(12, 3, 3, activation=nn.GELU)
    before = copy.deepcopy((model, target))
    with pytest.raises(growkit.GrowkitError, match=r"head.1 is a Tanh, and a GELU in the target"):
        growkit.grow(model, torch.randn(2, 6, 5), Like(target), inplace=True)
    assert all(
        same_state(a.state_dict(), b.state_dict()) for a, b in zip(before, (model, target), strict=True)
    )


@pytest.mark.parametrize(
    ("family", "wanted", "message"),
    [
        ("llama", {"num_attention_heads": 2, "head_dim": 32}, "nearest shape .* num_attention_heads=4"),
        ("llama", {"intermediate_size": 40, "hidden_size": 16}, "hidden_size=32, intermediate_size=48"),
        ("llama", {"num_hidden_layers": 1}, "keeps num_hidden_layers=2"),
        ("llama", {"attention_bias": True}, "attention_bias is False"),
        ("bert", {"hidden_size": 48, "num_attention_heads": 6}, "nearest shape .* hidden_size=64"),
    ],
)
def test_the_command_refuses_from_the_configs_alone(family, wanted, message, tmp_path):
    kind = {"llama": "LlamaForCausalLM", "bert": "BertForMaskedLM"}[family]
    config(family, architectures=[kind]).save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "model.safetensors").write_bytes(b"never read")
    config(family, **wanted).save_pretrained(tmp_path / "target")
    done = CliRunner().invoke(command, ["expand", str(tmp_path / "source"), f"--like={tmp_path / 'target'}"])
    assert done.exit_code == 1 and re.search(message, done.output), done.output


def test_random_init_reaches_a_target_with_fewer_heads_and_says_how_far_it_moved(tmp_path):
    model, target = decoder(), decoder(num_attention_heads=2, head_dim=16, hidden_size=48)
    optimizer = torch.optim.AdamW(model.parameters())
    model(**IDS, labels=IDS["input_ids"]).loss.backward()
    optimizer.step()
    grown = growkit.grow(model, IDS, Like(target.config, init="random"), optimizer=optimizer)
    report = growkit.report(grown)
    assert shapes(grown) == shapes(target) and not report.is_exact and report.difference > 0.1
    assert all(optimizer.state[p]["exp_avg"].shape == p.shape for p in grown.parameters())
    growkit.save(grown, tmp_path / "grown.safetensors")
    assert output_difference(grown, growkit.load(tmp_path / "grown.safetensors"), IDS) == 0


def test_it_combines_with_the_optimizer_and_freezing():
    optimizer = torch.optim.AdamW((model := decoder(tie_word_embeddings=True)).parameters())
    target = config(hidden_size=40, num_attention_heads=8, head_dim=16, num_hidden_layers=3)
    for is_grown in (False, True, True):
        optimizer.zero_grad()
        model(**IDS, labels=IDS["input_ids"]).loss.backward()
        optimizer.step()
        if not is_grown:
            growkit.grow(model, IDS, Like(target), inplace=True, optimizer=optimizer)
            growkit.freeze_old(model, optimizer)
            before, masks = copy.deepcopy(model.state_dict()), growkit.new_entries(model)
    moved = {name: p != before[name] for name, p in model.named_parameters()}
    assert all(
        not moved[name][~mask].any() and moved[name].any() == mask.any() for name, mask in masks.items()
    )


def test_a_sharded_folder_grows_into_a_config_file_as_windows_saves_it(tmp_path):
    (model := decoder(tie_word_embeddings=True)).save_pretrained(tmp_path / "source", max_shard_size="20KB")
    target = config(hidden_size=48, head_dim=16, num_hidden_layers=3)
    (tmp_path / "target.json").write_text(json.dumps(target.to_dict()), encoding="utf-8-sig")
    flags = ["--like", str(tmp_path / "target.json"), "-o", str(tmp_path / "grown")]
    done = CliRunner().invoke(command, ["expand", str(tmp_path / "source"), *flags])
    assert done.exit_code == 0 and "read into memory" not in done.output, done.output
    loaded = type(model).from_pretrained(tmp_path / "grown")
    assert shapes(loaded) == shapes(type(model)(target)) and output_difference(model, loaded, IDS) < 1e-5


@pytest.mark.parametrize(("target", "message"), [(3, "must be a module"), ("timm:nothing", "no such model")])
def test_what_is_no_target_is_refused(target, message):
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.grow(Own(8, 2, 2), torch.randn(2, 6, 5), Like(target))


def test_the_models_own_shape_leaves_nothing_to_grow():
    with pytest.raises(growkit.GrowkitError, match="already"):
        growkit.grow(decoder(), IDS, Like(config()))
