"""Folders that timm and diffusers open by themselves, and named classes."""

import json

import pytest
import timm
import torch
from checks import output_difference, randomise
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from support import images, small_cnn
from sweep_transformers import tiny

import growkit
from growkit.sources.examples import example_for


def expand(*arguments, status=0):
    result = CliRunner().invoke(command, ["expand", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def timm_folder(folder, name, labels=None, **options):
    model = randomise(timm.create_model(name, num_classes=3, **options), x := torch.randn(2, 3, 160, 160))
    timm.models.save_for_hf(model, folder, {"label_names": labels}, options, safe_serialization=True)
    return model, x


@pytest.mark.parametrize(
    ("name", "options", "stated"),
    [
        ("resnet10t", {"layers": (2, 1, 1, 1), "channels": (64, 8, 8, 8)}, {"layers": [4, 1, 1, 1]}),
        ("test_vit", {}, {"depth": 8}),
        ("test_convnext", {}, {"depths": [1, 2, 5, 3]}),
    ],
)
def test_timm_opens_a_deeper_model(name, options, stated, tmp_path):
    model, x = timm_folder(tmp_path / "old", name, **options)
    assert "timm.create_model('local-dir:" in expand(tmp_path / "old", "--blocks", 2, "-o", tmp_path / "new")
    assert json.loads((tmp_path / "new" / "config.json").read_text())["model_args"].items() >= stated.items()
    stock = timm.create_model(f"local-dir:{tmp_path / 'new'}", pretrained=True).eval()
    assert output_difference(model, stock, x) < 1e-6
    assert any(mask.any() for mask in growkit.new_entries(growkit.load(tmp_path / "new", model)).values())


def test_timm_opens_a_wider_transformer_that_grows_again(tmp_path):
    model, x = timm_folder(tmp_path / "0", "test_vit")
    (tmp_path / "0" / "NOTICE").write_text("kept")
    for number in (1, 2):
        expand(tmp_path / str(number - 1), "-n", 32, "-o", tmp_path / str(number))
        stock = timm.create_model(f"local-dir:{tmp_path / str(number)}", pretrained=True).eval()
        assert stock.embed_dim == 64 + 32 * number and output_difference(model, stock, x) < 1e-4
    assert (tmp_path / "2" / "NOTICE").exists()


def test_what_timm_cannot_build_is_not_written_as_if_it_could(tmp_path):
    model, x = timm_folder(tmp_path / "old", "test_efficientnet")
    assert "growkit's format" in expand(tmp_path / "old", "-n", 8, "-o", tmp_path / "new")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["growkit.safetensors"]
    assert output_difference(model, growkit.load(tmp_path / "new"), x) < 1e-5


_UNET = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
_UNET |= {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 12}
_UNET |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 2}
_DIT = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        (
            "AutoencoderKL",
            {"block_out_channels": (8,), "norm_num_groups": 4, "mid_block_add_attention": False},
            ["-n", 4],
        ),
        ("DiTTransformer2DModel", _DIT, ["--blocks", 2]),
    ],
)
def test_diffusers_opens_the_grown_folder(name, settings, options, tmp_path):
    kind = getattr(pytest.importorskip("diffusers"), name)
    example = example_for(model := kind(**settings).eval())
    randomise(model, example).save_pretrained(tmp_path / "old")
    assert f"{name}.from_pretrained" in expand(tmp_path / "old", *options)
    stock = kind.from_pretrained(tmp_path / "old-grown")
    assert stock.num_parameters() > model.num_parameters()
    assert stock.config.get("latent_channels") == model.config.get("latent_channels")
    assert output_difference(model, stock, example.fresh()) < 1e-4


def test_a_unet_whose_config_cannot_state_the_growth_says_so(tmp_path):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(**_UNET).eval()
    model.save_pretrained(tmp_path / "old")
    assert "growkit's format" in expand(tmp_path / "old", "-n", 8)
    assert not (tmp_path / "old-grown" / "config.json").exists()
    assert output_difference(model, growkit.load(tmp_path / "old-grown"), example_for(model)) < 1e-4


def test_a_pipeline_names_its_parts(tmp_path):
    (tmp_path / "unet").mkdir()
    for name in ("model_index.json", "unet/config.json"):
        (tmp_path / name).write_text("{}")
    assert "(unet)" in expand(tmp_path, "-n", 8, status=1)


def test_labels_reach_timms_config_and_the_label_files(tmp_path):
    timm_folder(old := tmp_path / "old", "test_vit", ["a", "b", "c"])
    (old / "labels.txt").write_bytes("\ufeffa\r\nb\r\nc".encode())
    (old / "class_index.json").write_text('{"0": "a", "1": "b", "2": "c"}')
    (old / "label2id.json").write_text('{"a": 0, "b": 1, "c": 2}')
    (old / "class_notes.txt").write_text("none")
    said = expand(old, "--labels", 'Füchsin, "owl, barn"', "-o", new := tmp_path / "new")
    assert "Füchsin is 3, owl, barn is 4" in said and "no part of the grown model: class_notes.txt" in said
    names = ["a", "b", "c", "Füchsin", "owl, barn"]
    stock = timm.create_model(f"local-dir:{new}", pretrained=True)
    assert stock.pretrained_cfg["label_names"] == names and stock.num_classes == 5
    assert (new / "labels.txt").read_bytes().decode().split("\r\n") == [*names, ""]
    assert list(json.loads((new / "class_index.json").read_bytes()).values()) == names
    assert list(json.loads((new / "label2id.json").read_bytes())) == names


@pytest.mark.parametrize("name", ["new", "new.safetensors"])
def test_labels_reach_a_transformers_config(name, tmp_path):
    model = tiny("DistilBertForSequenceClassification")
    model.config.id2label, model.config.label2id = {0: "cat", 1: "dog"}, {"cat": 0, "dog": 1}
    growkit.save(growkit.expand(model, example_for(model), labels=["fox", "owl"]), tmp_path / name)
    config = growkit.load(tmp_path / name).config
    assert config.id2label == dict(enumerate(["cat", "dog", "fox", "owl"])) and config.label2id["owl"] == 3
    assert model.config.num_labels == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DistilBertForSequenceClassification", {"labels": ["LABEL_1"]}, "already"),
        ("DistilBertForSequenceClassification", {"labels": ["a", "a"]}, "twice"),
        ("DistilBertForSequenceClassification", {"labels": ["a", " "]}, "one line"),
        ("DistilBertForSequenceClassification", {"labels": ["a"], "outputs": 2}, "can't name"),
        ("GPT2LMHeadModel", {"labels": ["a"]}, "not named classes"),
    ],
)
def test_labels_that_make_no_sense(name, options, message):
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.expand(model := tiny(name), example_for(model), **options)


def test_the_report_numbers_the_classes_of_a_model_without_a_config():
    assert "fox is 5" in str(growkit.report(growkit.expand(small_cnn(), images(), labels="fox")))
