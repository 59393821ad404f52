"""`verify` on files that hold more than a network. The releases' files serve as samples."""

import hashlib
import json
from pathlib import Path

import pytest
from pin_classifier import PINNED
from pin_continual import network
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import growkit
from growkit.api.compare import compare_sources

RELEASED = Path(__file__).parents[1] / "released" / "0.2.0"


def altered(file, folder, part="", notes=lambda notes: None):
    """A copy with the tensors whose keys have `part` in them reversed, or with other notes."""
    tensors = {key: t.flip(0) if part and part in key else t for key, t in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    notes((record := json.loads(metadata["growkit"]))["notes"])
    text = json.dumps(record)
    metadata |= {"growkit": text, "growkit.sha256": hashlib.sha256(text.encode()).hexdigest()}
    save_file(tensors, folder / "altered.safetensors", metadata)
    return folder / "altered.safetensors"


@pytest.mark.parametrize(
    ("part", "notes"),
    [
        ("head/weight", lambda notes: None),
        ("", lambda notes: notes["classifier"]["classes"].reverse()),
        ("", lambda notes: notes["classifier"]["preprocessing"].update(crop=0.5)),
    ],
    ids=["head", "classes", "preprocessing"],
)
def test_a_classifier_is_more_than_its_backbone(part, notes, tmp_path):
    file, model = RELEASED / "classifiers" / "lda.safetensors", PINNED["lda"][0]()
    assert compare_sources(file, altered(file, tmp_path), model, ()).passes()
    assert not compare_sources(file, altered(file, tmp_path, part, notes), model, ()).passes()


@pytest.mark.parametrize("part", ["router/means", "router/classes", "variant/6.bias"])
def test_a_routed_model_is_more_than_its_network(part, tmp_path):
    file = RELEASED / "states" / "routed-exported.safetensors"
    assert compare_sources(file, altered(file, tmp_path), network(), ()).passes()
    assert not compare_sources(file, altered(file, tmp_path, part), network(), ()).passes()


def test_a_classifier_is_not_its_backbone(tmp_path):
    file, model = RELEASED / "classifiers" / "lda.safetensors", PINNED["lda"][0]()
    growkit.save(growkit.load(file, model).features.backbone, tmp_path / "backbone.safetensors")
    with pytest.raises(growkit.GrowkitError, match="is a classifier model"):
        compare_sources(file, tmp_path / "backbone.safetensors", model, ())
