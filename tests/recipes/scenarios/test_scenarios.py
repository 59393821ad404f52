"""Data as users keep it."""

import shutil
import tarfile

import pytest
import torch
from growkit.recipes.errors import DataError
from growkit.recipes.scenarios.build import build_scenario
from growkit.recipes.training.configuration import resolve
from PIL import Image
from run_support import COLOURS, paint

import growkit
from growkit import recipes


def scenario(name, root, **settings):
    return build_scenario(resolve({"scenario": name, "data_dir": root, "image_size": 8, **settings}))


def colours(split):
    return {
        (int(label), tuple(image[:, 0, 0].tolist()))
        for image, label in zip(split.images, split.labels, strict=True)
    }


def test_permutations_differ_by_task_and_seed_and_serve_both_splits(digits):
    first, second = scenario("permuted-mnist", digits, tasks=2).tasks
    assert not torch.equal(first.permutation, second.permutation)
    assert not torch.equal(first.permutation, scenario("permuted-mnist", digits, seed=1).tasks[0].permutation)
    for split, source in ((first.train(), first.unpermuted_train), (first.test, first.unpermuted_test)):
        assert torch.equal(split.images.flatten(1), source.images.flatten(1)[:, first.permutation])


def test_the_papers_class_groups_and_ones_own(digits):
    def groups(**settings):
        return [
            task.test.labels.unique().tolist() for task in scenario("class-mnist", digits, **settings).tasks
        ]

    assert groups() == [[0, 1, 2], [2, 3, 4, 5], [0, 3, 6, 7], [6, 8, 9]]
    assert groups(groups="7, 1/2") == groups(groups=[[7, 1], [2]]) == [[1, 7], [2]]
    with pytest.raises(growkit.GrowkitError, match="the class '11'"):
        groups(groups="1,11")
    with pytest.raises(growkit.GrowkitError, match="has 4"):
        groups(tasks=5)


def test_validation_images_are_training_images_that_no_task_trains_on(digits):
    def images(splits):
        return {image.numpy().tobytes() for split in splits for image in split.images}

    whole, tuned = (scenario("class-mnist", digits, validate=on).tasks for on in (False, True))
    held = images(task.test for task in tuned)
    assert held <= images(task.train() for task in whole)
    assert not held & images(task.train() for task in tuned)


def test_mnist_does_not_pass_for_fashion_mnist(digits, tmp_path):
    for root in (digits, digits / "MNIST", digits / "MNIST" / "raw"):
        assert len(scenario("permuted-mnist", root).tasks) == 12
        with pytest.raises(DataError, match="FashionMNIST is not in"):
            scenario("permuted-fashion-mnist", root)
    shutil.copytree(digits / "MNIST", tmp_path / "FashionMNIST")
    assert len(scenario("class-fashion-mnist", tmp_path).tasks) == 4


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", None])
def test_a_damaged_mnist_file_is_named(digits, tmp_path, content):
    file = shutil.copytree(digits, tmp_path / "copy") / "MNIST" / "raw" / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:99] if content is None else content)
    with pytest.raises(DataError, match="t10k-images"):
        scenario("permuted-mnist", tmp_path / "copy")


def test_task_folders_share_classes_by_name_and_come_in_natural_order(tmp_path):
    for task, names in (
        ("task 10", ["red", "blue"]),
        ("tâsk 3", ["red", "green"]),
        ("task 2", ["green", "blue"]),
    ):
        for name in names:
            paint(tmp_path / task / name, name)
    found = scenario("folders", tmp_path)
    assert [task.name for task in found.tasks] == ["task 2", "task 10", "tâsk 3"]
    assert found.classes == ["blue", "green", "red"]
    assert colours(found.tasks[1].test) == {(0, COLOURS["blue"]), (2, COLOURS["red"])}
    assert (len(found.tasks[0].train()), len(found.tasks[0].test)) == (8, 2)
    assert [task.name for task in scenario("folders", tmp_path, folders="tâsk 3, task 2").tasks] == [
        "tâsk 3",
        "task 2",
    ]


def test_one_set_is_dealt_out_by_count_or_by_name(tmp_path):
    for name in COLOURS:
        paint(tmp_path / "train" / name, name)
        paint(tmp_path / "val" / name, name, 2)
    assert [task.name for task in scenario("folders", tmp_path, tasks=2).tasks] == [
        "blue, green",
        "grey, red",
    ]
    assert colours(scenario("folders", tmp_path, groups="red/blue").tasks[0].test) == {(3, COLOURS["red"])}
    with pytest.raises(growkit.GrowkitError, match="--tasks"):
        scenario("folders", tmp_path)


def test_odd_images_and_stray_files(tmp_path):
    paint(tmp_path / "red", "red")
    (folder := tmp_path / "grey").mkdir()
    Image.new("L", (5, 5), 128).save(folder / "a.JPG")
    Image.new("RGBA", (5, 5), (128, 128, 128, 255)).save(folder / "b.PNG")
    Image.new("I;16", (5, 5), 128 * 257).save(folder / "c.png")
    Image.new("RGB", (5, 5), COLOURS["grey"]).convert("P", palette=Image.Palette.ADAPTIVE).save(
        folder / "d.gif"
    )
    for stray in (".DS_Store", "grey/._a.JPG", "grey/Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    (task,) = scenario("folders", tmp_path, tasks=1).tasks
    assert len(task.train()) + len(task.test) == 9
    assert colours(task.train()) == colours(task.test) == {(0, COLOURS["grey"]), (1, COLOURS["red"])}


def test_an_empty_class_and_a_corrupt_image_are_named(tmp_path):
    paint(tmp_path / "red", "red")
    (tmp_path / "blue").mkdir()
    with pytest.raises(DataError, match="blue has no images"):
        scenario("folders", tmp_path, tasks=1)
    paint(tmp_path / "blue", "blue")
    (tmp_path / "blue" / "half.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(DataError, match=r"half\.jpg"):
        scenario("folders", tmp_path, tasks=1)


def test_freshstale(tmp_path):
    for kind in ("apple", "orange", "banana", "tomato", "capsicum", "bitter_gourd"):
        paint(tmp_path / f"fresh_{kind}", "green")
        paint(tmp_path / f"stale_{kind}", "grey", suffix="jpg")
    (tmp_path / "ImageLabels.txt").write_text("labels")
    tasks = scenario("freshstale", tmp_path).tasks
    assert [task.name for task in tasks][::5] == ["apple", "bitter_gourd"]
    assert colours(tasks[3].test) == {(0, COLOURS["green"]), (1, COLOURS["grey"])}
    shutil.rmtree(tmp_path / "stale_tomato")
    with pytest.raises(DataError, match="stale_tomato"):
        scenario("freshstale", tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "  \n\n").rstrip(),
        lambda text: text.replace(".png ", ".png\t").replace("/", "\\"),
    ],
)
def test_domainnet_lists_as_people_save_them(tmp_path, saved):
    for domain in ("real", "clipart", "quickdraw", "sketch"):
        for name in COLOURS:
            paint(tmp_path / domain / f"{name} thing", name, 3)
        for part, numbers in (("train", (0, 1)), ("test", (2,))):
            lines = [
                f"{domain}/{n} thing/image {i}.png {7 * k}\n" for k, n in enumerate(COLOURS) for i in numbers
            ]
            (tmp_path / f"{domain}_{part}.txt").write_bytes(saved("".join(lines)).encode())
    found = scenario("domainnet", tmp_path, classes=2)
    assert found.classes == ["red thing", "green thing"]
    assert [len(task.train()) for task in found.tasks] == [4] * 4
    assert colours(found.tasks[3].test) == {(0, COLOURS["red"]), (1, COLOURS["green"])}
    (tmp_path / "real_test.txt").write_text("\nreal/red thing/image 2.png\n")
    with pytest.raises(DataError, match=r"line 2 of .*real_test"):
        scenario("domainnet", tmp_path)


@pytest.mark.parametrize("method", ["sparsegrow", "sparsegrow-routed"])
def test_a_checkpoint_learns_image_folders_grows_and_reloads(tmp_path, method):
    growkit.save(pytest.importorskip("timm").create_model("test_resnet"), tmp_path / "pretrained.safetensors")
    for name in COLOURS:
        paint(tmp_path / "images" / name, name, 10)
    settings = {
        "data_dir": tmp_path / "images",
        "model": tmp_path / "pretrained.safetensors",
        "image_size": 16,
        "samples": 8,
    }
    result = recipes.run(
        "folders", tmp_path / "run", method=method, tasks=2, epochs=1, growth="widen", **settings
    )
    model = growkit.load(tmp_path / "run" / "model.safetensors")
    assert getattr(model, "network", model).fc.weight.shape == (4, 98)
    scores = [
        (model(x).argmax(1) == y).float().mean().item() for x, y in recipes.load_test_sets(tmp_path / "run")
    ]
    assert scores == pytest.approx(result["accuracy"][-1])


def test_the_real_cifar_subset_has_the_papers_groups(real_data, tmp_path):
    with tarfile.open(real_data / "cifar10-subset.tar.xz") as archive:
        archive.extractall(tmp_path, [m for m in archive if m.name.endswith("00.jpg")], filter="data")
    assert [task.name for task in scenario("class-cifar10", tmp_path).tasks][2:] == [
        "bird, dog, ship",
        "ship, truck",
    ]


def test_a_lone_task_folder_is_one_task_unless_its_classes_are_dealt_out(tmp_path):
    for name in COLOURS:
        paint(tmp_path / "day" / name, name)
    for settings in ({}, {"validate": True}):
        assert [task.name for task in scenario("folders", tmp_path, **settings).tasks] == ["day"]
    assert len(scenario("folders", tmp_path, tasks=2).tasks) == 2


def test_split_cifar_finds_its_own_set_and_deals_the_classes_out_in_order(tmp_path):
    for count in (10, 100):
        for number in range(count):
            for part in ("train", "test"):
                paint(tmp_path / f"cifar{count}" / part / f"kind {number}", "red", 1)
    ten, hundred = (scenario(f"split-cifar{count}", tmp_path).tasks for count in (10, 100))
    assert [task.test.labels.tolist() for task in ten] == torch.arange(10).view(5, 2).tolist()
    assert [task.test.labels.tolist() for task in hundred] == torch.arange(100).view(10, 10).tolist()
    for name, folder in (("split-cifar100", "cifar10"), ("split-cifar10", "cifar100")):
        with pytest.raises(DataError, match="is not in"):
            scenario(name, tmp_path / folder)
