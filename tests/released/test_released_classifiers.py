"""A release's classifiers score as they did, and learn more classes."""

from pathlib import Path

import torch
from pin_classifier import COLOURS, PINNED, paint
from releases import pinned
from safetensors.torch import load_file

import growkit
from growkit import recipes


@pinned(*(f"classifiers/{name}.safetensors" for name in PINNED))
def test_a_classifier_scores_as_it_did_and_goes_on(path, tmp_path):
    network = PINNED[path.stem][0]
    classifier, outputs = growkit.load(path, network()), load_file(path.with_stem("outputs"))
    logits = classifier(classifier.preprocessing.normalize(outputs["pixels"]))
    torch.testing.assert_close(logits, outputs[path.stem], rtol=1e-3, atol=1e-3)

    out = tmp_path / "next.safetensors"
    report = recipes.learn(paint(tmp_path / "new", ["lemon"], 1), path, out, architecture=network())
    assert [(row.name, row.total_images) for row in report.classes] == [
        (name, 10) for name in ("cherry", "lime", "prune é", "lemon")
    ]
    rows = recipes.predict(out, paint(tmp_path / "test", list(COLOURS), 2), architecture=network())
    assert [row.label for row in rows] == [Path(row.path).parent.name for row in rows]
