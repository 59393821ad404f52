"""No image is both learned and scored, and only those that a run uses are decoded."""

import shutil

import pytest
from growkit.recipes.errors import DataError
from growkit.recipes.images import reading
from growkit.recipes.scenarios.build import build_scenario
from growkit.recipes.training.configuration import resolve
from photo_support import photograph
from PIL import Image
from run_support import call, paint

KINDS = ["lime", "plum"]


def scenario(root, version=3, **settings):
    return build_scenario(
        resolve({"scenario": "folders", "data_dir": root, "image_size": 8, **settings}), None, version
    )


def pictures(splits):
    return [image.numpy().tobytes() for split in splits for image in split.images]


def saved_again(source, target):
    for file in list(source.rglob("*.png")):
        (copy := target / file.relative_to(source).with_suffix(".bmp")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.open(file).save(copy)


COPIES = {
    "in another format": lambda root: saved_again(root / "1", root / "1"),
    "in a subfolder": lambda root: shutil.copytree(root / "1/lime", root / "1/lime/backup"),
    "in the next task": lambda root: shutil.copytree(root / "1/lime", root / "2/lime/more"),
    "under another label": lambda root: shutil.copytree(root / "1/lime", root / "1/plum/more"),
}


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("kind", COPIES)
def test_copies_are_not_scored(tmp_path, kind, validate):
    for task in "12":
        photograph(tmp_path / task, KINDS, 40)
    COPIES[kind](tmp_path)
    tasks = scenario(tmp_path, validate=validate).tasks
    assert set(pictures(task.test for task in tasks)).isdisjoint(pictures(task.train() for task in tasks))
    assert all(len(task.test) == len(set(pictures([task.test]))) > 0 for task in tasks)


def test_a_test_folder_loses_its_copies_and_is_refused_if_it_has_nothing_else(tmp_path):
    saved_again(photograph(tmp_path / "train", KINDS, 4), tmp_path / "test")
    with pytest.raises(DataError, match="every test image"):
        scenario(tmp_path, tasks=1)
    photograph(tmp_path / "test", KINDS, 3)
    found = scenario(tmp_path, tasks=1)
    assert (len(found.tasks[0].test), found.remarks["copies_dropped"]) == (6, 8)


def test_classes_of_one_picture_are_marked(tmp_path):
    for name in ("red", "blue"):
        paint(tmp_path / "in" / "task" / name, name)
    with pytest.warns(UserWarning, match="one picture"):
        done = call(
            "run",
            "folders",
            "--data-dir",
            tmp_path / "in",
            "--model",
            "mlp",
            "--image-size",
            4,
            "-o",
            tmp_path / "run",
        )
    assert "scored on training images" in done.stdout


def test_links_to_a_parent_and_thumbnails_add_nothing_but_a_stored_run_keeps_its_files(tmp_path):
    photograph(tmp_path / "day", KINDS, 5)
    photograph(tmp_path / "day/lime", {"@eaDir": "lemon"}, 5)
    shutil.copy(tmp_path / "day/plum/0.png", tmp_path / "day/plum/copy.png")
    assert len(scenario(tmp_path, version=2).tasks[0].train()) == 8 + 5
    (tmp_path / "day/lime/up").symlink_to("..")
    (tmp_path / "day/top").symlink_to(tmp_path)
    (task,) = scenario(tmp_path).tasks
    assert (len(task.train()), len(task.test)) == (8, 2)


def test_only_the_images_in_use_are_decoded(tmp_path, monkeypatch):
    decoded, read = [], reading.read_image
    monkeypatch.setattr(reading, "read_image", lambda path, how: decoded.append(path) or read(path, how))
    photograph(tmp_path / "day", KINDS, 30)
    first, second = (scenario(tmp_path, train_size=4, test_size=2, seed=seed) for seed in (0, 1))
    assert len(decoded) == 2 * 6
    assert first.checksum == second.checksum
