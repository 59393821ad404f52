"""Saving, loading and recognising models."""

import copy
import json

import pytest
import timm
import torch
import torchvision
from checks import output_difference, randomise
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import images, mlp, same_state, small_cnn
from torch import nn

import growkit
from growkit.api.checkpoint import expand_source
from growkit.pipeline.history import Architecture, History, history_of
from growkit.sources.architectures import build, with_classes
from growkit.sources.loading import load_into, read_extras
from growkit.sources.naming import doubt_about
from growkit.sources.saving import write_checkpoint

X = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def metadata(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["growkit"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.mobilenet_v3_small(num_classes=7),
        lambda: torchvision.models.mnasnet0_5(),
        lambda: timm.create_model("resnet10t", num_classes=7),
        lambda: timm.create_model("test_vit", img_size=160),
    ],
)
def test_a_library_model_reloads_by_name(make, tmp_path):
    model = make()
    x = torch.randn(2, 3, 160, 160)
    grown = growkit.expand(randomise(model, x), x, 2)
    growkit.save(grown, tmp_path / "wide.safetensors")
    loaded = growkit.load(tmp_path / "wide.safetensors")
    assert type(loaded) is type(model)
    assert not loaded.training
    assert output_difference(grown, loaded, x) == 0


def test_a_library_model_that_was_altered_comes_back_altered(tmp_path):
    model = randomise(torchvision.models.resnet18(), X)
    model.maxpool = nn.Identity()
    growkit.save(growkit.expand(model, X, 2), tmp_path / "wide.safetensors")
    assert output_difference(model, growkit.load(tmp_path / "wide.safetensors"), X) < 1e-4
    assert output_difference(model, growkit.load(tmp_path / "wide.safetensors", model), X) < 1e-4


def test_an_own_class_is_given_at_its_original_size_and_left_so(tmp_path):
    grown = growkit.expand(small_cnn(), images(), 2)
    growkit.save(grown, path := tmp_path / "wide.safetensors")
    fresh = small_cnn()
    assert same_state(growkit.load(path, model=fresh).state_dict(), grown.state_dict())
    assert fresh[0].out_channels == 8
    assert load_file(path).keys() == grown.state_dict().keys()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: mlp(3, 6, 2), "before any growth"),
        (lambda: mlp(3, 4, 2, 2), "missing from the file: 4.weight"),
        (lambda: mlp(3, 4, 3), "of another shape"),
        (lambda: nn.Sequential(mlp(3, 4, 2)), "grown from a model"),
        (lambda: growkit.expand(mlp(3, 4, 2), torch.randn(2, 3), 1), "grown in another way"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_untouched(wrong, message, tmp_path):
    growkit.save(growkit.expand(mlp(3, 4, 2), torch.randn(2, 3), 2), tmp_path / "wide.safetensors")
    model = wrong()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match=message):
        load_into(model, tmp_path / "wide.safetensors")
    assert same_state(model.state_dict(), state)


def test_mixed_dtypes_ties_and_strides_survive(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5, bias=False))
        model[2].weight = model[0].weight
        model.register_buffer("table", torch.ones(3, 2).t())
        model.register_buffer("unstored", torch.ones(3), persistent=False)
        return model

    model = make().bfloat16()
    model[1].float()
    grown = growkit.expand(model, torch.randint(5, (2, 3)), 2)
    growkit.save(grown, path := tmp_path / "wide.safetensors")
    loaded = growkit.load(path, make())
    assert "2.weight" not in load_file(path)
    assert loaded[2].weight is loaded[0].weight
    assert same_state(loaded.state_dict(), grown.state_dict())
    assert (loaded[1].weight.dtype, loaded.unstored.dtype) == (torch.float32, torch.bfloat16)


def test_extras_lie_beside_the_model(tmp_path):
    grown = growkit.expand(mlp(3, 4, 2), torch.randn(2, 3), 2)
    write_checkpoint(grown, path := tmp_path / "state.safetensors", {"mask": torch.ones(3)}, {"task": 2})
    assert read_extras(path)[1] == {"task": 2}
    assert same_state(growkit.load(path, mlp(3, 4, 2)).state_dict(), grown.state_dict())


@pytest.mark.parametrize(("classes", "channels"), [(1000, 3), (10, 1), (0, 3)])
def test_a_bare_file_is_recognised_with_any_head_and_stem(classes, channels, tmp_path):
    x = X[:, :channels]
    model = randomise(timm.create_model("resnet18", num_classes=classes, in_chans=channels), x)
    save_file(model.state_dict(), tmp_path / "resnet18.safetensors")
    loaded = growkit.load(tmp_path / "resnet18.safetensors")
    assert history_of(loaded).architecture.inferred
    assert output_difference(model, loaded, x) < 1e-6


def test_weights_that_fit_several_networks_grow_and_then_ask_which_they_are(tmp_path):
    model = randomise(timm.create_model("resnetblur18"), X)
    save_file(model.state_dict(), bare := tmp_path / "best.safetensors")
    result = expand_source(str(bare), [growkit.Widen(channels=2)], None, shapes=[X.shape])
    assert result.loader.endswith("model='torchvision:resnet18')")
    assert "timm:resnetblur18" in metadata(result.path)["architecture"]["alternatives"]
    with pytest.raises(growkit.GrowkitError, match=r"timm:resnetblur18.*growkit\.load\(.*, model='"):
        growkit.load(result.path)
    for given in (model, "resnetblur18"):
        corrected = growkit.load(result.path, given)
        assert output_difference(model, corrected, X) < 1e-4
    growkit.save(corrected, result.path)
    assert output_difference(model, growkit.load(result.path), X) < 1e-4


@pytest.mark.parametrize("around", [(nn.Sigmoid(), None), (None, nn.Softmax(1))], ids=["before", "after"])
def test_a_head_with_layers_that_left_no_keys_grows_and_then_asks_for_the_model(around, tmp_path):
    model = timm.create_model("test_resnet")
    model.fc = nn.Sequential(*filter(None, (around[0], nn.Linear(model.fc.in_features, 3), around[1])))
    save_file(randomise(model, X).state_dict(), bare := tmp_path / "tuned.safetensors")
    grown = expand_source(str(bare), [growkit.Widen(channels=2)], None, shapes=[X.shape]).path
    for file, name in ((bare, None), (bare, "test_resnet"), (grown, None), (grown, "test_resnet")):
        with pytest.raises(growkit.GrowkitError, match="fc is a Sequential"):
            growkit.load(file, name)
    assert output_difference(model, growkit.load(grown, model), X) < 1e-4


def test_a_file_of_an_earlier_version_opens_as_the_network_that_it_was_taken_for():
    guess = {"library": "timm", "name": "resnet18", "inferred": True, "alternatives": ["timm:resnetblur18"]}
    stored = {"architecture": guess, "steps": []}
    assert doubt_about(History.from_dict(stored).architecture)
    assert not doubt_about(History.from_dict(stored | {"inputs": None}).architecture)


def test_class_names_in_a_checkpoint_follow_its_weights(tmp_path):
    about = {"class_names": ["cat", "dog"], "labels": ["cat", "cat", "dog"], "data": "/home/me"}
    torch.save({"model": small_cnn().state_dict(), **about}, grown := tmp_path / "last.pt")
    for _ in range(2):
        grown = expand_source(str(grown), [growkit.Widen(channels=1)], None, model="support:small_cnn").path
    with safe_open(grown, "pt") as file:
        assert {key: file.metadata().get(key) for key in about} == dict.fromkeys(about) | {
            "class_names": '["cat", "dog"]'
        }


def test_a_file_does_not_say_where_the_pretrained_weights_were(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "customer.pth")
    model = timm.create_model("test_resnet", pretrained=True, pretrained_cfg_overlay={"file": str(weights)})
    growkit.save(model, file := tmp_path / "model.safetensors")
    assert b"customer" not in file.read_bytes() and model.pretrained_cfg["file"] == str(weights)
    assert same_state(growkit.load(file).state_dict(), model.state_dict())


def test_models_with_the_same_shapes_and_other_plans_are_refused(tmp_path):
    # One has GroupNorm where the other has LayerNorm.
    save_file(timm.create_model("test_efficientnet_ln").state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(growkit.GrowkitError, match="timm:test_efficientnet_gn, timm:test_efficientnet_ln"):
        growkit.load(tmp_path / "model.safetensors")
    assert "LayerNorm" in repr(growkit.load(tmp_path / "model.safetensors", "test_efficientnet_ln"))


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_timm_folder_names_its_model(is_flat, tmp_path):
    model = randomise(timm.create_model("resnetblur18", num_classes=4), X)
    timm.models._hub.save_for_hf(model, str(tmp_path), safe_serialization=True)
    if is_flat:
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config.pop("pretrained_cfg") | config))
    assert output_difference(model, growkit.load(tmp_path), X) == 0


def test_a_new_head_keeps_the_body_and_the_name(tmp_path):
    save_file(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "model.safetensors")
    old = growkit.load(tmp_path / "model.safetensors")
    growkit.save(with_classes(old, 3), tmp_path / "three.safetensors")
    new = growkit.load(tmp_path / "three.safetensors")
    assert new(X).shape == (2, 3)
    assert same_state(new.features.state_dict(), old.features.state_dict())


def test_a_detector_on_a_pretrained_backbone_reloads_by_name(tmp_path):
    options = {"num_classes": 3, "frozen_norms": True}
    model = build(Architecture("torchvision", "fasterrcnn_mobilenet_v3_large_320_fpn", options), blank=True)
    model.transform.min_size, model.transform.max_size, model.roi_heads.score_thresh = (32,), 32, 0.25
    growkit.save(model, tmp_path / "detector.safetensors")
    loaded = growkit.load(tmp_path / "detector.safetensors")
    assert (repr(loaded), loaded.roi_heads.score_thresh) == (repr(model), 0.25)
    assert same_state(loaded.state_dict(), model.state_dict())
