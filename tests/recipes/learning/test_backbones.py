"""Models of each library as the start of a lesson, and the methods under `growkit run`."""

from contextlib import suppress

import pytest
import torch
import torchvision
from growkit.recipes.learning.taps import choose_taps
from growkit.recipes.learning.variants import METHODS
from growkit.recipes.training.configuration import resolve
from growkit.recipes.training.runs import execute
from photo_support import photograph
from safetensors.torch import load_file

import growkit
from growkit import GrowkitError, recipes

TINY = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}


def taps_of(model, side):
    with torch.device("meta"):
        return choose_taps(model.eval(), lambda: model(torch.empty(3, 3, side, side)), 3, with_side=True)


@pytest.mark.parametrize(
    ("name", "pooled", "layout"),
    [
        ("resnet18", ["layer2", "layer3", "layer4"], "channels_first"),
        (
            "vit_b_16",
            ["encoder.layers.encoder_layer_5", "encoder.layers.encoder_layer_8", "encoder"],
            "tokens",
        ),
    ],
)
def test_features_come_from_the_ends_of_stages_and_blocks(name, pooled, layout):
    with torch.device("meta"):
        taps = taps_of(torchvision.models.get_model(name), 224)
    assert [tap.module for tap in taps if tap.pooled][:2] == pooled[:2]
    assert {tap.layout for tap in taps} == {layout}


def two_lessons(tmp_path, source, **options):
    """The second needs no word about the architecture."""
    first = recipes.learn(
        photograph(tmp_path / "1", ["cherry", "plum"], 6), source, tmp_path / "1.safetensors", **options
    )
    second = recipes.learn(photograph(tmp_path / "2", ["lime"], 6), first.path, tmp_path / "2.safetensors")
    rows = recipes.predict(second.path, photograph(tmp_path / "test", ["cherry", "lime", "plum"], 1))
    assert [row.label for row in rows] == ["cherry", "lime", "plum"]
    assert "widened" not in " ".join(first.notes)
    return growkit.load(second.path)


@pytest.mark.parametrize("kind", ["Dinov2Model", "ViTForImageClassification", "CLIPModel"])
def test_a_transformers_folder(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    vision = TINY if kind == "Dinov2Model" else TINY | {"intermediate_size": 16}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    settings = {"vision_config": vision, "text_config": text} if kind == "CLIPModel" else vision
    model = getattr(transformers, kind)
    model(model.config_class(**settings)).save_pretrained(tmp_path / "start")
    transformers.ViTImageProcessor(size=32, image_mean=[0.3] * 3).save_pretrained(tmp_path / "start")
    classifier = two_lessons(tmp_path, tmp_path / "start", image_size=16)
    assert classifier.preprocessing.mean == pytest.approx((0.3,) * 3)
    assert classifier.description.interpolate_pos_encoding == (kind != "Dinov2Model")


def test_a_timm_model(tmp_path):
    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model("test_resnet.r160_in1k")
    assert two_lessons(tmp_path, model, image_size=32, method="lda").preprocessing.mean == (0.5, 0.5, 0.5)


def test_torchvisions_weights_by_name(tmp_path, monkeypatch):
    """They are taken from torch's cache, where this test puts them."""
    torch.manual_seed(0)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(weights, cache / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2])
    classifier = two_lessons(tmp_path, "squeezenet1_1", image_size=32, method="nearest-mean")
    torch.testing.assert_close(classifier.features.backbone.state_dict(), weights)


def test_a_model_with_random_features_is_refused(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3))
    model[0].register_forward_hook(lambda _, __, output: output * torch.rand_like(output))
    with pytest.raises(GrowkitError, match="other features each time"):
        recipes.learn(photograph(tmp_path / "in", ["plum"]), model, tmp_path / "1.safetensors", method="lda")


@pytest.mark.parametrize("method", METHODS)
def test_under_growkit_run_with_a_stop_between_tasks(tmp_path, method):
    (
        photograph(tmp_path / "data" / "1", ["cherry", "plum"], 20),
        photograph(tmp_path / "data" / "2", ["lime"], 20),
    )
    settings = {
        "data_dir": str(tmp_path / "data"),
        "model": "mlp",
        "width": 12,
        "image_size": 8,
        "device": "cpu",
    }
    config, finished = resolve({"scenario": "folders", "method": method, **settings}), []
    assert execute(config, tmp_path / "whole", False)["accuracy"] == [[1, 0], [1, 1]]

    def interrupt(doing, *_):
        finished.append(doing)
        if finished.count("task 2/2: finish") == 1:
            raise KeyboardInterrupt

    for _ in range(2):
        with suppress(KeyboardInterrupt):
            execute(config, tmp_path / "broken", True, interrupt)
    assert finished.count("task 1/2: finish") == 1
    whole, broken = (tmp_path / name / "model.safetensors" for name in ("whole", "broken"))
    torch.testing.assert_close(load_file(broken), load_file(whole), rtol=1e-3, atol=1e-5)
    report = recipes.learn(photograph(tmp_path / "later", ["lemon"]), whole, tmp_path / "3.safetensors")
    assert (report.lesson, report.accuracy, report.earlier_accuracy) == (3, 1, None)
    assert not [
        key for key, t in load_file(whole).items() if ("/seen/" in key or "/held_out/" in key) and len(t)
    ]


def test_predict_takes_the_model_of_any_run(tmp_path):
    settings = {"method": "sgd", "model": "mlp", "width": 12, "image_size": 8, "epochs": 30}
    recipes.run(
        "folders",
        tmp_path / "run",
        data_dir=photograph(tmp_path / "in", ["lime", "plum"]),
        tasks=1,
        **settings,
    )
    rows = recipes.predict(
        tmp_path / "run" / "model.safetensors", photograph(tmp_path / "test", ["lime", "plum"], 1)
    )
    assert [row.label for row in rows] == ["lime", "plum"]


def test_a_class_that_two_tasks_share_counts_once(run):
    folder = run(scenario="class-mnist", groups="0,1/1,2/0,2", method="lda")["folder"]
    assert growkit.load(folder / "model.safetensors").images_by_class()[:4].tolist() == [40, 40, 40, 0]
