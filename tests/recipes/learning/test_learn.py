"""Lessons, one after another, from folders as people have them."""

import os
import shutil
import unicodedata

import pytest
import torch
from growkit.recipes.learning import resuming
from growkit.recipes.learning.variants import METHODS
from photo_support import CLASSES, own_model, photograph
from PIL import Image
from run_support import call
from safetensors.torch import load_file
from torch import nn

import growkit
from growkit import GrowkitError, recipes

OWN = {"architecture": "photo_support:own_model"}


def teach(tmp_path, name, kinds, model=None, count=12, style=None, **options):
    """Learn from new images, and then delete them."""
    folder, out = photograph(tmp_path / name, kinds, count, **style or {}), tmp_path / f"{name}.safetensors"
    report = recipes.learn(folder, model or own_model(), out, **(OWN if model else {}), **options)
    shutil.rmtree(folder)
    return report


def accuracy(model, folder):
    rows = recipes.predict(model, folder, **OWN)
    return sum(os.path.basename(os.path.dirname(row.path)) == row.label for row in rows) / len(rows)


@pytest.mark.parametrize("method", METHODS)
def test_earlier_classes_are_kept_without_their_images(tmp_path, method):
    first = teach(tmp_path, "first", ["cherry", "plum"], method=method)
    earlier = first.path.read_bytes()
    second = teach(tmp_path, "second", ["lime", "lemon", "plum"], first.path)
    assert first.path.read_bytes() == earlier
    rows = [(row.name, row.images, row.total_images, row.held_out) for row in second.classes]
    assert rows == [("cherry", 0, 12, 2), ("plum", 12, 24, 4), ("lemon", 12, 12, 2), ("lime", 12, 12, 2)]
    assert (second.method, second.lesson, second.held_out, second.earlier_held_out) == (method, 2, 6, 4)
    assert accuracy(second.path, photograph(tmp_path / "test", ["cherry", "plum", "lime", "lemon"])) == 1


def test_the_report_shows_what_a_new_class_costs_an_earlier_one(tmp_path):
    first = teach(tmp_path, "first", ["cherry", "plum"], count=60, method="lda")
    second = teach(tmp_path, "second", {"twin": "cherry"}, first.path, count=60)
    cherry, plum, _ = second.classes
    assert second.earlier_accuracy_before == first.accuracy == plum.accuracy == 1
    assert cherry.taken_for == "twin"
    assert second.earlier_accuracy == pytest.approx((cherry.accuracy + 1) / 2)


def test_a_new_domain_of_known_classes(tmp_path):
    kinds, dusk = ["cherry", "tomato", "lemon"], {"dim": 0.3, "noise": 6}
    by_day = teach(tmp_path, "day", kinds, count=30)
    both = teach(tmp_path, "dusk", kinds, by_day.path, count=30, style=dusk)
    test = photograph(tmp_path / "test at dusk", kinds, **dusk)
    assert accuracy(by_day.path, test) < 0.8 < accuracy(both.path, test)
    assert accuracy(both.path, photograph(tmp_path / "test by day", kinds)) > 0.8


@pytest.mark.parametrize("method", ["lda", "ranpac", "nearest-mean"])
def test_frozen_methods_give_the_same_head_in_any_order(tmp_path, method):
    every, heads = photograph(tmp_path / "all", list(CLASSES)), []
    for order in ([list(CLASSES)], [["plum", "lemon"], ["tomato"], ["lime", "cherry"]]):
        model = "photo_support:own_model"
        for kinds in order:
            folder = tmp_path / "-".join(kinds)
            for kind in kinds:
                shutil.copytree(every / kind, folder / kind)
            options = OWN if os.path.exists(model) else {}
            model = recipes.learn(folder, model, f"{folder}.safetensors", method=method, **options).path
        classifier = growkit.load(model, own_model())
        heads.append(classifier.weight[[classifier.classes.index(kind) for kind in CLASSES]])
    assert (heads[0] - heads[1]).norm() < 0.02 * heads[0].norm()


def test_the_default_grows_the_model_and_trains_only_what_is_new(tmp_path):
    model = own_model()
    first = recipes.learn(
        photograph(tmp_path / "first", ["cherry", "tomato"], 30), model, tmp_path / "1.safetensors"
    )
    torch.testing.assert_close(model.state_dict(), own_model().state_dict(), rtol=0, atol=0)
    grown = growkit.load(first.path, own_model()).features.backbone.state_dict()
    for name, old in model.state_dict().items():
        assert torch.equal(grown[name][tuple(map(slice, old.shape))], old)
    for block in "23":
        assert grown[f"{block}.second.weight"][:, 8:].abs().sum((0, 2, 3)).gt(0).sum() > 8
    later = growkit.load(teach(tmp_path, "second", ["plum"], first.path).path, own_model())
    torch.testing.assert_close(later.features.backbone.state_dict(), grown, rtol=0, atol=0)


def test_a_model_that_cannot_be_widened_still_learns_and_says_so(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    report = recipes.learn(
        photograph(tmp_path / "in", ["plum", "lime"]), model, tmp_path / "1.safetensors", image_size=16
    )
    assert report.accuracy == 1
    assert "can't be widened" in " ".join(report.notes)


@pytest.mark.parametrize("method", METHODS)
def test_one_image_beside_hundreds(tmp_path, method):
    photograph(tmp_path / "first", ["lime"], 1)
    report = teach(tmp_path, "first", ["cherry", "plum"], count=100, method=method)
    assert [(row.images, row.accuracy) for row in report.classes] == [(100, 1), (1, None), (100, 1)]
    assert accuracy(report.path, photograph(tmp_path / "test", ["cherry", "plum", "lime"])) == 1


@pytest.mark.parametrize("method", METHODS)
def test_one_image_and_one_class_at_a_time(tmp_path, method):
    first = teach(tmp_path, "first", ["cherry"], count=1, method=method)
    assert "one class" in first.notes[-1]
    second = teach(tmp_path, "second", ["plum"], first.path, count=1)
    assert "not calibrated" in second.notes[-1]
    rows = recipes.predict(second.path, photograph(tmp_path / "test", ["plum"]), **OWN)
    assert all(row.label == "plum" and 0.5 < row.score < 0.9 for row in rows)


def test_the_file_grows_only_by_the_hashes_of_more_images(tmp_path):
    first = teach(tmp_path, "first", {str(number): "plum" for number in range(20)}, count=1, method="lda")
    sizes = [
        teach(tmp_path, f"of {count}", ["cherry"], first.path, count=count).path.stat().st_size
        for count in (100, 300)
    ]
    assert sizes[1] - sizes[0] == pytest.approx(200 * 34, abs=100)


def test_an_untidy_folder(tmp_path):
    names = {"вишня [red]": "cherry", unicodedata.normalize("NFD", "prune é"): "plum", "train": "lime"}
    root = photograph(tmp_path / "in", names, count=6)
    photograph(root, {"вишня [red]/more/deeper": "tomato", ".git": "lemon"}, count=2)
    Image.open(root / "train" / "0.png").convert("CMYK").save(root / "train" / "print.JPG")
    (root / "empty").mkdir(), (root / "all broken").mkdir()
    for stray in (
        "notes.txt",
        "train/Thumbs.db",
        "train/._0.png",
        "train/broken.jpg",
        "all broken/a.png",
        "loose.png",
    ):
        (root / stray).write_text("no image")
    (root / "train" / "cut.png").write_bytes((root / "train" / "1.png").read_bytes()[:300])
    (root / "train" / "link.png").symlink_to("nowhere")
    done = call("learn", root, "--model", OWN["architecture"], "-o", tmp_path / "1.safetensors")
    assert done.exit_code == 0, done.output
    skipped = [line for line in done.stderr.splitlines() if line.startswith("Skipped")]
    assert len(skipped) == 4
    assert all(
        name in line
        for name, line in zip(("a.png", "broken.jpg", "cut.png", "link.png"), skipped, strict=True)
    )
    assert all(
        word in done.stdout
        for word in ("вишня [red]", "loose.png", "empty has no image", "not classes: all broken")
    )
    classifier = growkit.load(tmp_path / "1.safetensors", own_model())
    assert classifier.classes == ["prune é", "train", "вишня [red]"]
    assert (classifier.statistics.counts + classifier.held_out.labels.bincount()).tolist() == [6, 7, 8]


def test_likely_slips_are_pointed_out(tmp_path):
    first = teach(tmp_path, "week", ["cherry", "plum"], method="lda")
    photograph(tmp_path / "week", {"cherry": "cherry", "Plum ": "lime", "lime": "lime"})
    notes = " ".join(recipes.learn(tmp_path / "week", first.path, tmp_path / "2.safetensors", **OWN).notes)
    assert all(words in notes for words in ("learned before", "'Plum ' and 'plum'", "in another class too"))


def test_refusals_write_nothing(tmp_path):
    earlier = teach(tmp_path, "first", ["cherry", "plum"], method="lda").path
    folder, out = photograph(tmp_path / "in", ["lime"]), tmp_path / "out.safetensors"
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    cases = {
        "never writes over": {"out": earlier, "force": True},
        "--force": {"model": own_model(), "out": earlier},
        "end the output's name in .safetensors": {"out": tmp_path / "out.pt"},
        "can't write": {"out": earlier / "out.safetensors"},
        "method lda": {"method": "grow"},
        "unknown method 'sgd'": {"method": "sgd"},
        "image size 16": {"image_size": 32},
        "from 1 to 2048": {"image_size": 10**6},
        "does not take images": {"model": own_model(), "image_size": 2},
        "--architecture module:factory": {"architecture": None},
        "folder of images for each class": {"folder": folder / "lime"},
        "can't read": {"folder": tmp_path / "nowhere"},
        "device": {"device": "toaster"},
    }
    for message, case in cases.items():
        with pytest.raises(GrowkitError, match=message):
            recipes.learn(**{"folder": folder, "model": earlier, "out": out, **OWN, **case})
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def stop_at(doing, done):
    def progress(*stage):
        if stage[0].startswith(doing) and stage[1] >= done:
            raise KeyboardInterrupt

    return progress


def test_a_stopped_lesson_goes_on_and_ends_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "SECONDS_BETWEEN_SAVES", 0)
    folder, out = photograph(tmp_path / "in", ["cherry", "tomato"], 70), tmp_path / "out" / "1.safetensors"
    (folder / "cherry" / "5.png").write_text("no image")
    whole = recipes.learn(folder, own_model(), tmp_path / "whole.safetensors")
    for stop in (("Training", 0), ("Training", 7), ("Reading", 128)):
        with pytest.raises(KeyboardInterrupt):
            recipes.learn(folder, own_model(), out, progress=stop_at(*stop))
        (unfinished,) = out.parent.iterdir()
    with pytest.raises(GrowkitError, match="unfinished"):
        recipes.predict(unfinished, folder, **OWN)
    stages = []
    resumed = recipes.learn(folder, own_model(), out, progress=lambda *stage: stages.append(stage))
    assert stages[0] == ("Reading images", 128, 140)
    assert (resumed.classes, resumed.skipped) == (whole.classes, whole.skipped)
    torch.testing.assert_close(load_file(out), load_file(whole.path), rtol=1e-3, atol=1e-5)
    assert list(out.parent.iterdir()) == [out]


def test_a_stopped_lesson_begins_anew_if_its_images_have_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "SECONDS_BETWEEN_SAVES", 0)
    earlier = teach(tmp_path, "first", ["cherry"], method="lda").path
    folder, out = photograph(tmp_path / "in", ["plum"]), tmp_path / "2.safetensors"
    with pytest.raises(KeyboardInterrupt):
        recipes.learn(folder, earlier, out, progress=stop_at("Reading", 12), **OWN)
    photograph(folder, {"plum": "lime"})
    recipes.learn(folder, earlier, out, **OWN)
    assert accuracy(out, photograph(tmp_path / "test", {"plum": "lime", "cherry": "cherry"})) == 1
    assert growkit.load(out, own_model()).statistics.counts.tolist() == [10, 10]


def test_a_loaded_classifier_can_go_on_and_is_left_as_it_is(tmp_path):
    loaded = growkit.load(teach(tmp_path, "first", ["cherry", "plum"]).path, own_model())
    report = recipes.learn(photograph(tmp_path / "in", ["lime", "plum"]), loaded, tmp_path / "2.safetensors")
    assert len(report.classes) == 3
    assert (loaded.classes, loaded.statistics.counts.tolist()) == (["cherry", "plum"], [10, 10])
