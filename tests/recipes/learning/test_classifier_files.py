"""Files of every version give the same scores and take further lessons. Damaged ones are refused."""

from pathlib import Path

import pytest
import torch
from growkit.recipes.learning.classifier import VERSION
from pin_classifier import COLOURS, FILES, PINNED, convolutions, paint
from safetensors.torch import load_file

import growkit
from growkit import GrowkitError, recipes
from growkit.sources.saving import write_checkpoint


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", PINNED)
def test_a_released_file_scores_as_it_did_and_goes_on(tmp_path, version, name):
    network, path = PINNED[name][0], FILES / f"v{version}" / f"{name}.safetensors"
    classifier, outputs = growkit.load(path, network()), load_file(path.with_name("outputs.safetensors"))
    logits = classifier(classifier.preprocessing.normalize(outputs["pixels"]))
    torch.testing.assert_close(logits, outputs[name], rtol=1e-3, atol=1e-3)

    out = tmp_path / "next.safetensors"
    report = recipes.learn(paint(tmp_path / "new", ["lemon"], 1), path, out, architecture=network())
    assert [(row.name, row.total_images) for row in report.classes] == [
        (name, 10) for name in ("cherry", "lime", "prune é", "lemon")
    ]
    rows = recipes.predict(out, paint(tmp_path / "test", list(COLOURS), 2), architecture=network())
    assert [row.label for row in rows] == [Path(row.path).parent.name for row in rows]


def test_saving_a_loaded_classifier_keeps_all_of_it(tmp_path):
    path = FILES / f"v{VERSION}" / "grow.safetensors"
    growkit.save(growkit.load(path, convolutions()), tmp_path / "again.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "again.safetensors"), load_file(path), rtol=0, atol=0)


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
    backbone, tensors, notes = growkit.load(
        FILES / "v1" / "grow.safetensors", convolutions()
    ).checkpoint_parts()
    DAMAGES[message](tensors, notes["classifier"])
    write_checkpoint(backbone, tmp_path / "damaged.safetensors", tensors, notes)
    with pytest.raises(GrowkitError, match=message):
        growkit.load(tmp_path / "damaged.safetensors", convolutions())
