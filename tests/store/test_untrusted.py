"""A checkpoint may come from anyone."""

import copy
import hashlib
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from checks import output_difference
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import same_state
from torch import nn

import growkit
from growkit.trace import attributes

FILES = Path(__file__).parent / "files"


def encoder():
    """The class of files/encoder-v1.safetensors."""
    layer = nn.TransformerEncoderLayer(4, 2, 3, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Linear(2, 4), layer, nn.Linear(4, 2)).eval()


@pytest.mark.parametrize(("name", "make"), [("encoder-v1", encoder), ("resnet-v1", lambda: None)])
def test_files_of_every_released_version_open(name, make):
    expected = load_file(FILES / f"{name}-outputs.safetensors")
    model = growkit.load(FILES / f"{name}.safetensors", make())
    torch.testing.assert_close(model(expected["input"]), expected["output"])


def stored(name):
    with safe_open(FILES / f"{name}.safetensors", "pt") as file:
        return file.metadata()


def forge(folder, name, data=None, **entries):
    """A copy of a stored file with other metadata, and a checksum to match."""
    text = stored(name)["growkit"] if data is None else json.dumps(data)
    metadata = stored(name) | {"growkit": text, "growkit.sha256": hashlib.sha256(text.encode()).hexdigest()}
    save_file(load_file(FILES / f"{name}.safetensors"), folder / "forged.safetensors", metadata | entries)
    return folder / "forged.safetensors"


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(growkit.GrowkitError, match=r"version 4.*upgrade"):
        growkit.load(forge(tmp_path, "resnet-v1", **{"growkit.version": "4"}))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


junk = st.one_of(
    st.sampled_from([None, True, [], {}, "", "os", "0.weight", 0, 1, -1, 2**31, 10**30, 0.5, float("nan")]),
    st.integers(0, 20),
    st.lists(st.integers(-1, 9), max_size=4),
)


def mutated(draw, name):
    data = json.loads(stored(name)["growkit"])
    *path, last = draw(st.sampled_from(list(places(data))[1:]))
    parent = data
    for key in path:
        parent = parent[key]
    if draw(st.integers(0, 5)):
        parent[last] = draw(junk)
    else:
        del parent[last]
    return data


@settings(max_examples=60)
@given(st.data())
def test_damaged_metadata_is_refused_unless_nothing_changed(tmp_path_factory, data):
    whole = stored("encoder-v1")["growkit"]
    text = data.draw(
        st.sampled_from([whole, json.dumps(mutated(data.draw, "encoder-v1"), separators=(",", ":"))])
    )
    path = forge(tmp_path_factory.getbasetemp(), "encoder-v1", growkit=text)
    right = growkit.load(FILES / "encoder-v1.safetensors", encoder())
    with nullcontext() if text == whole else pytest.raises(growkit.GrowkitError, match="damaged"):
        assert output_difference(right, growkit.load(path, encoder()), torch.randn(2, 3, 2)) == 0


@pytest.mark.parametrize(("name", "make"), [("encoder-v1", encoder), ("resnet-v1", lambda: None)])
def test_forged_metadata_can_change_nothing_but_numbers(tmp_path, name, make):
    right, loaded = growkit.load(FILES / f"{name}.safetensors", make()), []

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        try:
            model = growkit.load(forge(tmp_path, name, mutated(data.draw, name)), make())
        except growkit.GrowkitError:
            loaded.append(False)
            return
        loaded.append(True)
        assert same_state(model.state_dict(), right.state_dict())
        assert attributes.numbers(model).keys() == attributes.numbers(right).keys()
        assert [type(module) for module in model.modules()] == [type(module) for module in right.modules()]

    check()
    assert set(loaded) == {True, False}


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("0.training", [False, True]),
        ("1.dropout.p", [0.1, 0.9]),
        ("0.in_features", [2, "two"]),
        ("__class__", [0, 1]),
    ],
)
def test_only_sizes_and_eps_can_be_set(path, change, tmp_path):
    data = json.loads(stored("encoder-v1")["growkit"])
    data["steps"][0]["attributes"][path] = change
    with pytest.raises(growkit.GrowkitError, match=path):
        growkit.load(forge(tmp_path, "encoder-v1", data), encoder())


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"library": "planted", "name": "make"}, "can't build"),
        ({"library": "growkit", "name": "planted:make"}, "can't build"),
        ({"library": "transformers", "name": "pipeline", "options": {"config": {}}}, "no model class"),
        ({"library": "timm", "name": "local-dir:planted"}, "no such model"),
        ({"library": "timm", "name": "resnet18", "options": {"checkpoint_path": "a.pt"}}, "may set"),
        (
            {"library": "torchvision", "name": "resnet18", "options": {"weights": "DEFAULT"}},
            "unknown options",
        ),
        ({"library": "growkit", "name": "resnet18", "options": {"width": 6000}}, "far larger"),
        (
            {
                "library": "transformers",
                "name": "GPT2Model",
                "options": {"config": {"n_layer": 10**9, "n_embd": 12}},
            },
            "the limit is",
        ),
    ],
)
def test_an_architecture_cannot_import_fetch_or_exhaust(architecture, message, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def make(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    data = json.loads(stored("resnet-v1")["growkit"]) | {"architecture": architecture}
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.load(forge(tmp_path, "resnet-v1", data))
    assert "planted" not in sys.modules


def test_code_in_a_model_folder_is_not_run(tmp_path):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "model_type": "planted",
        "architectures": ["Planted"],
        "auto_map": {"AutoModel": "planted.Planted"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(encoder().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(growkit.GrowkitError, match="runs no code"):
        growkit.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("excess", ["steps", "bytes", "growth"])
def test_limits(excess, tmp_path):
    data = json.loads(stored("encoder-v1")["growkit"])
    if excess == "steps":
        data["steps"] = [{}] * 10_001
    elif excess == "bytes":
        data["notes"] = {"padding": " " * 50_000_000}
    else:
        huge = copy.deepcopy(data["steps"][0]["runs"])
        data["steps"][0]["runs"] = [[[kept, 10**9, *rest] for kept, _, *rest in runs] for runs in huge]
    with pytest.raises(growkit.GrowkitError, match=r"the limit is|more than the file has"):
        growkit.load(forge(tmp_path, "encoder-v1", data), encoder())
