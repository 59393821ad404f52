"""Scoring a classifier, editing its classes, turning strange images away, and a file for use only."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from photo_support import own_model, photograph, pixels_of
from run_support import call
from safetensors.torch import load_file

import growkit
from growkit import GrowkitError, recipes

KINDS, OWN = ["cherry", "lime", "plum"], ("--architecture", "photo_support:own_model")


def learned(folder):
    return recipes.learn(folder, own_model(), folder.with_suffix(".safetensors"), method="lda").path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return learned(photograph(tmp_path_factory.mktemp("learned") / "in", KINDS, 100))


def test_evaluate_counts_each_class_alike_and_no_image_that_was_learned(model, tmp_path):
    test = photograph(tmp_path / "set" / "test", {"cherry": "cherry", "fig": "lemon"}, 8)
    photograph(test, {"lime": "plum"}, 2), photograph(tmp_path / "set" / "train", ["lime"], 1)
    shutil.copy(model.with_suffix("") / "lime" / "7.png", test / "lime")
    words = (
        "evaluate",
        model,
        test.parent,
        *OWN,
        "--json",
        tmp_path / "a.json",
        "--picture",
        tmp_path / "a.png",
    )
    assert call(*words).exit_code == 0
    assert all(text in call(*words).stdout for text in ("0 of 2", "7.png", "left out: fig", "Wrote"))
    found = json.loads((tmp_path / "a.json").read_text())
    assert (found["accuracy"], found["balanced_accuracy"]) == pytest.approx((0.8, 0.5))
    assert found["confusions"] == [{"name": "lime", "taken_for": "plum", "images": 2}]
    assert [row["images"] for row in found["classes"]] == [8, 2, 0]
    assert found["calibration_error"] == pytest.approx(0.2, abs=0.05)
    assert "not a picture" in call("evaluate", model, test, *OWN, "--picture", test / "lime/0.png").stderr
    assert "all of these images" in call("evaluate", model, model.with_suffix(""), *OWN).stderr


def test_a_merge_gives_the_head_of_a_model_that_was_taught_the_merged_class(model, tmp_path):
    folder = shutil.copytree(model.with_suffix(""), tmp_path / "in")
    (folder / "plum").rename(folder / "lime" / "plums")
    words = ("--rename", "plum=lime", "--rename", "cherry=a=b", "-o", tmp_path / "out.safetensors")
    assert call("classes", model, *OWN, *words).stdout.split()[2:6] == ["a=b", "100", "lime", "200"]
    merged, taught = (growkit.load(path, own_model()) for path in (words[-1], learned(folder)))
    assert torch.cosine_similarity(merged.weight, taught.weight).min() > 0.999


def test_a_removed_class_leaves_no_image_behind_and_can_be_learned_again(model, tmp_path):
    out = tmp_path / "out.safetensors"
    assert recipes.edit_classes(model, out, remove=["cherry"], architecture=own_model()) == {
        "lime": 100,
        "plum": 100,
    }
    assert (
        recipes.evaluate(out, photograph(tmp_path / "test", KINDS, 5), architecture=own_model())["accuracy"]
        == 1
    )
    again = recipes.learn(
        model.with_suffix(""), out, tmp_path / "again.safetensors", architecture=own_model()
    )
    assert [(row.name, row.images) for row in again.classes] == [("lime", 0), ("plum", 0), ("cherry", 100)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--remove", "plums"), "did you mean 'plum'"),
        (("--rename", "plum="), "needs a name"),
        (("--rename", "plum=a", "--remove", "plum"), "both"),
        ([word for kind in KINDS for word in ("--remove", kind)], "has to stay"),
    ],
)
def test_a_wrong_edit_is_refused(model, tmp_path, words, message):
    assert message in call("classes", model, *OWN, *words, "-o", tmp_path / "out.safetensors").stderr
    assert not list(tmp_path.iterdir())


def test_two_classes_of_one_name_are_not_saved(model, tmp_path):
    classifier = growkit.load(model, own_model())
    classifier.classes.pop()
    with pytest.raises(GrowkitError, match="name of its own"):
        growkit.save(classifier, tmp_path / "out.safetensors")


def test_unknown_images_in_python_in_a_file_for_use_and_in_onnx(model, tmp_path):
    test, final = photograph(tmp_path / "test", [*KINDS, "lemon"], 50), tmp_path / "final.safetensors"
    rows = recipes.predict(model, test, unknown=0.2, architecture=own_model())
    is_unknown, is_strange = np.array([(not row.label, "lemon" in row.path) for row in rows]).T
    assert 0.08 < is_unknown[~is_strange].mean() < 0.35 and is_unknown[is_strange].mean() > 0.9
    with pytest.raises(GrowkitError, match="from 60 held-out"):
        recipes.predict(model, test, unknown=0.001, architecture=own_model())

    assert call("export", model, "-o", final, *OWN).exit_code == 0
    assert not [
        key
        for key in load_file(final)
        if key.split("/")[2:3] in (["held_out"], ["seen"], ["means"], ["scatter"])
    ]
    assert recipes.predict(final, test, unknown=0.2, architecture=own_model()) == rows
    assert (
        "for use only" in call("learn", test, "--model", final, *OWN, "-o", tmp_path / "b.safetensors").stderr
    )

    onnxruntime = pytest.importorskip("onnxruntime")
    # As with many classes. The export checks the scores itself.
    (classifier := growkit.load(final, own_model())).description.power = 0.5
    recipes.export(classifier, tmp_path / "model.onnx", unknown=0.2)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (known,) = session.run(["known"], {"images": pixels_of(row.path for row in rows)})
    assert (known == is_unknown).sum() <= 1


def test_what_is_made_of_a_private_classifier_is_private(model, tmp_path):
    (private := Path(shutil.copy(model, tmp_path))).chmod(0o600)
    recipes.export(private, tmp_path / "a.safetensors", architecture=own_model())
    recipes.edit_classes(
        private, tmp_path / "b.safetensors", rename={"plum": "sloe"}, architecture=own_model()
    )
    recipes.learn(
        photograph(tmp_path / "in", ["lemon"], 2),
        private,
        tmp_path / "c.safetensors",
        architecture=own_model(),
    )
    assert {file.stat().st_mode & 0o077 for file in tmp_path.glob("*.safetensors")} == {0}
