"""Classifier files are saved whole, and damaged ones are refused."""

from pathlib import Path

import pytest
import torch
from growkit.recipes.learning.classifier import VERSION
from pin_classifier import convolutions
from safetensors.torch import load_file

import growkit
from growkit import GrowkitError
from growkit.sources.saving import write_checkpoint

PINNED_FILE = Path(__file__).parents[2] / "released/0.2.0/classifiers/grow.safetensors"


def test_saving_a_loaded_classifier_keeps_all_of_it(tmp_path):
    path = PINNED_FILE
    growkit.save(growkit.load(path, convolutions()), tmp_path / "again.safetensors")
    again, stored = load_file(tmp_path / "again.safetensors"), load_file(path)
    torch.testing.assert_close({key: again[key] for key in stored}, stored, rtol=0, atol=0)


DAMAGES = {
    "upgrade growkit": lambda tensors, notes: notes.update(version=VERSION + 1),
    "named twice": lambda tensors, notes: notes.update(classes=["a", "a", "b"]),
    "head/weight": lambda tensors, notes: notes.update(classes=["a", "b"]),
    "damaged.*Validation": lambda tensors, notes: notes["preprocessing"].update(size=10**6),
    "no attribute `nowhere`": lambda tensors, notes: notes["taps"][0].update(module="nowhere"),
    "classifier/means": lambda tensors, notes: tensors.pop("classifier/means"),
    "scatter": lambda tensors, notes: tensors["classifier/scatter"].fill_(torch.nan),
    "out of range": lambda tensors, notes: tensors["classifier/held_out/labels"].fill_(3),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_or_newer_file_is_refused(tmp_path, message):
    backbone, tensors, notes = growkit.load(PINNED_FILE, convolutions()).checkpoint_parts()
    DAMAGES[message](tensors, notes["classifier"])
    write_checkpoint(backbone, tmp_path / "damaged.safetensors", tensors, notes)
    with pytest.raises(GrowkitError, match=message):
        growkit.load(tmp_path / "damaged.safetensors", convolutions())
