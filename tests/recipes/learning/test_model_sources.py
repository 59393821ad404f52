"""The model that a lesson starts from is the one that its user means."""

import json

import pytest
import torch
from safetensors.torch import save_file

import growkit
from growkit.sources.naming import from_factory


def test_factory_files_of_one_name_give_their_own_models(tmp_path):
    for width in (2, 3):
        (tmp_path / str(width)).mkdir()
        code = f"from torch import nn\ndef make(): return nn.Linear(1, {width})"
        (tmp_path / str(width) / "twice_named.py").write_text(code)
    assert [from_factory(f"{tmp_path}/{n}/twice_named.py:make").out_features for n in (2, 3, 2)] == [2, 3, 2]


def test_a_background_class_is_dropped_as_timm_drops_it(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=5)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    stated = {"num_classes": 4, "label_offset": 1, "classifier": "fc"}
    config = {"architecture": "test_resnet", "num_classes": 4, "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert torch.equal(growkit.load(tmp_path).fc.weight, theirs.fc.weight)
