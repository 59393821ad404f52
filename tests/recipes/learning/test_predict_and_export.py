"""From a classifier's file to a table, to CSV and to ONNX."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from photo_support import own_model, photograph, pixels_of
from PIL import Image
from run_support import call

import growkit
from growkit import GrowkitError, recipes

OWN = ("--architecture", "photo_support:own_model")
NAMES = {"=SUM(A1)": "cherry", '李子, "[b]"': "plum", "lime\x1b[2J": "lime"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("learned")
    return recipes.learn(photograph(root / "in", NAMES), own_model(), root / "model.safetensors").path


def test_csv_has_the_top_labels_as_text(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photograph(tmp_path / "@new", {"deep/er": "cherry", "b": "plum"}, 1)
    (tmp_path / "@new" / "broken.png").write_text("no image")
    done = call("predict", model, "@new", "--csv", "out.csv", "--top", 9, *OWN)
    assert call("predict", model, "@new", "--csv", "out.csv", "--top", 9, *OWN).exit_code == 0
    assert done.exit_code == 0 and "broken.png" in done.stderr
    with open("out.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "score"]
    assert [row[:2] for row in rows[::3]] == [
        ["'@new/b/0.png", '李子, "[b]"'],
        ["'@new/deep/er/0.png", "'=SUM(A1)"],
    ]
    scores = [float(row[2]) for row in rows[:3]]
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1, abs=1e-5)
    printed = call("predict", model, "@new", "--csv", "-", "--top", 9, *OWN).stdout
    assert list(csv.reader(printed.splitlines())) == [header, *rows]


def test_the_table_shows_names_as_they_are_spelled(model, tmp_path):
    lines = call("predict", model, photograph(tmp_path, ["lime", "plum"], 1), *OWN).stdout.splitlines()
    assert lines[0].split() == ["path", "label", "score"]
    assert "lime\\x1b[2J" in lines[1] and '李子, "[b]"' in lines[2]


def test_predict_refuses_and_writes_nothing(model, tmp_path):
    image = photograph(tmp_path / "in", ["lime"], 2) / "lime" / "0.png"
    (broken := tmp_path / "broken.png").write_text("no image")
    growkit.save(own_model(), plain := tmp_path / "plain.safetensors")
    (empty := tmp_path / "empty").mkdir()
    out, before = tmp_path / "out.csv", image.read_bytes()
    cases = {
        "not a file or folder": (model, tmp_path / "nowhere", "--csv", out),
        "no images": (model, empty, "--csv", out),
        "no image can be read": (model, broken, "--csv", out),
        "names no classes": (plain, image, "--csv", out),
        "written over": (model, "--csv", image, image.with_name("1.png")),
        "not a table of predictions": (model, image, "--csv", broken),
    }
    for message, words in cases.items():
        done = call("predict", *words, *OWN)
        assert done.exit_code == 1 and message in done.stderr
    assert not out.exists() and image.read_bytes() == before


def test_python_warns_of_an_unreadable_image(model, tmp_path):
    (photograph(tmp_path, ["plum"], 1) / "broken.png").write_text("no image")
    with pytest.warns(UserWarning, match="broken.png"):
        (row,) = recipes.predict(growkit.load(model, own_model()), tmp_path)
    assert row.label == '李子, "[b]"'


def test_scores_are_calibrated_on_new_images(tmp_path):
    kinds = ["cherry", "tomato"]
    folder, out = photograph(tmp_path / "in", kinds, 400, noise=70), tmp_path / "model.safetensors"
    recipes.learn(folder, own_model(), out, method="lda")
    rows = recipes.predict(out, photograph(tmp_path / "test", kinds, 200, noise=70), architecture=own_model())
    right = np.mean([f"{row.label}/" in row.path for row in rows])
    assert 0.55 < right < 0.95
    assert np.mean([row.score for row in rows]) == pytest.approx(right, abs=0.08)


def test_onnx_runtime_gives_what_predict_gives(model, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert call("export", model, "-o", tmp_path / "model.onnx", *OWN).exit_code == 0
    assert b"growkit/recipes" not in (tmp_path / "model.onnx").read_bytes()
    rows = recipes.predict(
        model, photograph(tmp_path / "test", ["plum", "lime", "lemon"], 3), architecture=OWN[1]
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    (scores,) = session.run(None, {"images": pixels_of(row.path for row in rows)})
    assert [classes[label] for label in scores.argmax(1)] == [row.label for row in rows]
    assert scores.max(1) == pytest.approx([row.score for row in rows], abs=1e-4)
    assert "--force" in call("export", model, "-o", tmp_path / "model.onnx", *OWN).stderr

    # The guide's code, on a photo that has to be cropped and resized.
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").rename("animals.onnx")
    mixed = Image.blend(*(Image.open(f"test/{kind}/0.png") for kind in ("plum", "lime")), 0.5)
    mixed.resize((33, 25)).save("one-more.jpg")
    guide = (Path(__file__).parents[3] / "docs" / "photos.md").read_text()
    exec(guide.partition("```py\n")[2].partition("```")[0], result := {})
    (row,) = recipes.predict(model, "one-more.jpg", architecture=OWN[1])
    assert result["scores"].max() == pytest.approx(row.score, abs=1e-4) and row.score < 0.95


def test_an_export_that_differs_from_the_model_is_not_written(model, tmp_path):
    pytest.importorskip("onnxruntime")
    classifier = growkit.load(model, own_model())
    classifier.register_forward_hook(
        lambda _, __, logits: logits * (1.1 if torch.onnx.is_in_onnx_export() else 1)
    )
    with pytest.raises(GrowkitError, match="other scores"):
        recipes.export(classifier, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
