"""What is done to a model besides growth comes back from its file, or the file asks for the model."""

import json

import pytest
import timm
import torch
import torchvision
from checks import output_difference, randomise
from safetensors.torch import save_file
from support import mlp, same_state
from sweep_transformers import tiny
from torch import nn
from torch.nn.utils import parametrizations, prune

import growkit
from growkit.sources import saving

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(3, 90, (2, 6), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:the config of")
EDITS = {
    "head": lambda m: m.reset_classifier(5),
    "no head": lambda m: m.reset_classifier(0),
    "dropout head": lambda m: setattr(
        m, "fc", nn.Sequential(nn.Dropout(0.3), nn.Linear(m.fc.in_features, 4))
    ),
    "no bias": lambda m: setattr(m, "fc", nn.Linear(m.fc.in_features, 4, bias=False)),
    "no pool": lambda m: setattr(m, "maxpool", nn.Identity()),
    "no block": lambda m: setattr(m, "layer1", nn.Identity()),
    "activation": lambda m: setattr(m, "act1", nn.LeakyReLU(0.3)),
    "stride": lambda m: setattr(m.conv1[0], "stride", (1, 1)),
    "drop rate": lambda m: setattr(m, "drop_rate", 0.25),
    "pruned": lambda m: prune.l1_unstructured(m.layer1[0].conv1, "weight", 0.5),
    "old norm": lambda m: nn.utils.weight_norm(m.layer1[0].conv1),
    "norm": lambda m: parametrizations.weight_norm(m.layer1[0].conv1),
    "spectral": lambda m: parametrizations.spectral_norm(m.layer1[0].conv1),
}


def small(**options):
    return randomise(timm.create_model("test_resnet", num_classes=3, **options), X)


def again(model, path, instance=None):
    growkit.save(model, path)
    loaded = growkit.load(path, instance)
    assert same_state(loaded.state_dict(), model.state_dict())
    assert sorted(repr(loaded).split()) == sorted(repr(model).split())
    return loaded


@pytest.fixture(scope="module")
def grown_file(tmp_path_factory):
    growkit.save(
        growkit.expand(small(), X, 2, outputs=1), path := tmp_path_factory.mktemp("f") / "g.safetensors"
    )
    return path


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_loading_comes_back(edit, grown_file, tmp_path):
    EDITS[edit](model := growkit.load(grown_file))
    loaded = again(model.eval(), tmp_path / "edited.safetensors")
    assert torch.equal(loaded(X), model(X))
    assert loaded.drop_rate == model.drop_rate


@pytest.mark.parametrize("edit", ["dropout head", "pruned"])
def test_an_edit_between_growths_comes_back(edit, grown_file, tmp_path):
    EDITS[edit](model := growkit.load(grown_file))
    model = growkit.expand(model.eval(), X, strategy="lateral", only="fc")
    model = growkit.expand(model, X, 2)
    assert torch.equal(again(model, tmp_path / "folder")(X), model(X))


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "act1", Doubling()),
        lambda m: m.act1.register_forward_hook(lambda module, arguments, output: 2 * output),
        lambda m: setattr(m.act1, "forward", torch.tanh),
    ],
)
def test_code_of_ones_own_makes_the_file_ask_for_the_model(edit, grown_file, tmp_path):
    edit(model := growkit.load(grown_file))
    growkit.save(model, path := tmp_path / "edited.safetensors")
    with pytest.raises(growkit.GrowkitError, match="model="):
        growkit.load(path)
    edit(by_hand := small())
    assert torch.equal(growkit.load(path, by_hand)(X), model(X))


@pytest.mark.parametrize("options", [{"channels": 2, "outputs": 1}, {"strategy": "lateral"}])
def test_an_own_class_comes_back_with_a_new_head(options, tmp_path):
    model = growkit.expand(mlp(3, 4, 2), torch.randn(2, 3), **options)
    model[2] = nn.Linear(model[2].in_features, 7)
    for instance in (mlp(3, 4, 2), mlp(3, 4, 7)):
        again(model, tmp_path / "edited.safetensors", instance)


def stack(*middle):
    return nn.Sequential(nn.Conv1d(3, 4, 1), *middle).eval()


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ([nn.GELU()], [nn.GELU("tanh")]),
        ([nn.LeakyReLU(0.2)], [nn.LeakyReLU()]),
        ([Doubling()], [nn.Identity()]),
        ([nn.ReLU(), nn.Sigmoid()], [nn.ReLU()]),
        ([], [nn.Softmax(1)]),
        ([nn.Conv1d(4, 4, 3, stride=2)], [nn.Conv1d(4, 4, 3)]),
        ([nn.GroupNorm(2, 4)], [nn.GroupNorm(1, 4)]),
    ],
    ids=str,
)
def test_an_instance_with_other_layers_than_were_saved_is_refused(saved, given, tmp_path):
    growkit.save(stack(*saved), tmp_path / "own.safetensors")
    with pytest.raises(growkit.GrowkitError, match=r"not the one that .* was saved from"):
        growkit.load(tmp_path / "own.safetensors", stack(*given))


def test_an_instance_may_differ_in_what_changes_no_result(tmp_path):
    model = stack(nn.SyncBatchNorm(4), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.MaxPool1d((2,), 2))
    growkit.save(model, tmp_path / "own.safetensors")
    given = stack(nn.BatchNorm1d(4, momentum=0.5), nn.ReLU(), nn.Identity(), nn.MaxPool1d(2), nn.Dropout())
    x = torch.randn(2, 3, 6)
    assert torch.equal(growkit.load(tmp_path / "own.safetensors", given)(x), model(x))


@pytest.mark.parametrize("options", [{"drop_path_rate": 0.2}, {"features_only": True, "out_indices": (1, 3)}])
def test_timm_options_come_back(options, tmp_path):
    model = growkit.expand(small(**options), X, 2)
    assert output_difference(model, again(model, tmp_path / "wide.safetensors"), X) == 0


LANGUAGE_EDITS = {
    "vocabulary": (lambda m: m.resize_token_embeddings(120, mean_resizing=False), True),
    "activation": (lambda m: setattr(m.transformer.h[0].mlp, "act", nn.ReLU()), False),
    "dropout": (lambda m: setattr(m.transformer.drop, "p", 0.45), False),
    "block": (lambda m: m.transformer.h.pop(1), False),
    "untied": (lambda m: setattr(m.lm_head, "weight", nn.Parameter(2 * m.lm_head.weight)), None),
}


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
@pytest.mark.parametrize("edit", LANGUAGE_EDITS)
def test_an_edited_language_model_comes_back(edit, name, tmp_path):
    change, is_ordinary = LANGUAGE_EDITS[edit]
    change(model := growkit.expand(tiny("GPT2LMHeadModel").eval(), IDS, 8, outputs=2))
    assert torch.equal(again(model, tmp_path / name)(IDS).logits, model(IDS).logits)
    if name == "folder" and is_ordinary is not None:
        assert (tmp_path / name / "config.json").exists() == is_ordinary


@pytest.mark.parametrize("options", [{"strategy": "lateral"}, {"channels": 3, "native": False}])
def test_growth_that_save_pretrained_would_lose_gets_a_warning(options, tmp_path):
    with pytest.warns(UserWarning, match="save_pretrained"):
        growkit.save(growkit.expand(tiny("BertForMaskedLM"), IDS, **options), tmp_path / "wide")
    with pytest.warns(UserWarning, match="save_pretrained"):
        growkit.load(tmp_path / "wide")


def test_a_bare_file_with_pruned_layers_is_recognised(tmp_path):
    model = randomise(torchvision.models.shufflenet_v2_x0_5(), X)
    prune.l1_unstructured(model.conv1[0], "weight", 0.5)
    nn.utils.weight_norm(model.conv5[0])
    save_file(model.state_dict(), tmp_path / "tuned.safetensors")
    assert torch.equal(again(growkit.load(tmp_path / "tuned.safetensors"), tmp_path / "b")(X), model(X))


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("way", [1, -1])
def test_the_old_and_new_keys_of_a_norm_are_the_same(kind, way, tmp_path):
    saved, built = (
        nn.Sequential(getattr(home, kind)(nn.Linear(3, 4))).eval()
        for home in (nn.utils, parametrizations)[::way]
    )
    save_file(saved.state_dict(), tmp_path / "bare.safetensors")
    x = torch.randn(2, 3)
    torch.testing.assert_close(growkit.load(tmp_path / "bare.safetensors", built)(x), saved(x))


def test_the_written_file_is_what_is_checked(monkeypatch, tmp_path):
    write = saving.write_file
    monkeypatch.setattr(
        saving, "write_file", lambda f, state, *rest: write(f, {k: -t for k, t in state.items()}, *rest)
    )
    with pytest.raises(growkit.GrowkitError, match="read back"):
        growkit.save(small(), tmp_path / "model.safetensors")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "edits",
    [
        {"layers": {"fc": {"class": "DataParallel", "options": {}}}},
        {"layers": {"fc": {"class": "Linear", "options": {"in_features": 10**6, "out_features": 10**6}}}},
        {"layers": {"forward": {"class": "ReLU", "options": {}}}},
        {"settings": {"_modules": {"dict": []}}},
        {"settings": {"unheard_of": 1}},
        {"reparametrised": {"fc.weight": ["other", None]}},
        {"tensors": {"fc.weight": "nothing"}},
        {"layers": 3},
        {"else": {}},
    ],
    ids=json.dumps,
)
def test_edits_that_make_no_sense_are_refused(edits, grown_file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("growkit.sources.edits.Edits.encode", lambda self: edits)
        patch.setattr("growkit.sources.rebuilding.check", lambda *arguments, **options: None)
        growkit.save(growkit.load(grown_file), tmp_path / "forged.safetensors")
    with pytest.raises(growkit.GrowkitError, match="stored edit"):
        growkit.load(tmp_path / "forged.safetensors")
