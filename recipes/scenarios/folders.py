"""Data sets that are folders of images: the user's own, and FreshStale."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import (
    class_name,
    entries,
    file_key,
    images_under,
    is_image,
    lists_as_version_2,
    natural,
    splits,
    subfolders,
)
from growkit.recipes.scenarios.tasks import ImageSet, Split

from growkit.apply.tensors import seeded

# Each file's hash, path and label.
Labelled = list[tuple[int, Path, int]]
_FRESHSTALE = ("apple", "orange", "banana", "tomato", "capsicum", "bitter_gourd")


def data_root(config: Config, usual_name: str = "") -> Path:
    """`--data-dir`, or the folder of the set's usual name inside it."""
    if config.data_dir is None:
        raise DataError(f"{config.scenario} is not downloaded for you; pass --data-dir")
    if not (root := Path(config.data_dir)).is_dir():
        raise DataError(f"{root} is not a folder")
    return root / usual_name if (root / usual_name).is_dir() else root


def listed(config: Config, usual: Sequence[str]) -> list[str]:
    """The task folders that the user names, or the usual ones."""
    names = [name.strip() for name in config.folders.split(",")] if config.folders else list(usual)
    return names if config.groups or len(names) == 1 else names[: config.tasks]


def image_set(name: str, train: Labelled, test: Labelled) -> ImageSet:
    """A set of files, which are not decoded until the run knows which it uses."""
    parts = [torch.tensor([(key, label) for key, _, label in files]) for files in (train, test)]
    files = {key: path for key, path, _ in (*train, *test)}
    return ImageSet(name, Split(*parts[0].T), Split(*parts[1].T), files=files)


def _labelled(folder: Path, label: int) -> Labelled:
    if not (found := images_under(folder)):
        raise DataError(f"{folder} has no images; add some or remove the folder")
    return [(file_key(file), file, label) for file in found]


def _with_fifth_held_out(name: str, classes: dict[Path, int]) -> ImageSet:
    """A set that has no test images of its own. The same are held out whatever the run's seed."""
    train, test = [], []
    for folder, label in classes.items():
        if len(files := _labelled(folder, label)) < 2:
            raise DataError(f"{folder} has one image, and a class needs one to train on and one to test on")
        if (
            len(distinct := {key: (key, path, label) for key, path, _ in files}) > 1
            and not lists_as_version_2()
        ):
            files = list(distinct.values())
        tested = set(torch.randperm(len(files), generator=seeded("test"))[: max(1, len(files) // 5)].tolist())
        train += [file for row, file in enumerate(files) if row not in tested]
        test += [files[row] for row in sorted(tested)]
    return image_set(name, train, test)


def read_sets(folders: Sequence[Path]) -> tuple[list[ImageSet], list[str]]:
    """Read folders of class folders. A class name means the same class in every set."""
    parts = [splits(folder) for folder in folders]
    classes = sorted({class_name(path) for train, _ in parts for path in subfolders(train)}, key=natural)

    def labels(part: Path) -> dict[Path, int]:
        if not (found := subfolders(part)):
            raise DataError(f"{part} needs a folder of images for each class")
        if unknown := [path for path in found if class_name(path) not in classes]:
            raise DataError(f"{unknown[0]} is a test class with no training folder of that name")
        return {path: classes.index(class_name(path)) for path in found}

    def read(folder: Path, train: Path, test: Path | None) -> ImageSet:
        if test is None:
            return _with_fifth_held_out(folder.name, labels(train))
        files = [
            [file for item in labels(part).items() for file in _labelled(*item)] for part in (train, test)
        ]
        return image_set(folder.name, files[0], files[1])

    return [read(folder, *part) for folder, part in zip(folders, parts, strict=True)], classes


def read_folders(config: Config) -> tuple[list[ImageSet], list[str]]:
    """The user's own images: a folder for each task, or one set whose classes are dealt out to tasks."""
    children = subfolders(root := data_root(config))
    holds_classes = all(any(map(is_image, entries(c))) or not subfolders(c) for c in children)
    if not config.folders and (splits(root)[0] != root or holds_classes):
        return read_sets([root])
    sets, classes = read_sets([root / name for name in listed(config, [c.name for c in children])])
    return [replace(source, is_task=True) for source in sets], classes


def read_freshstale(config: Config) -> tuple[list[ImageSet], list[str]]:
    """For each fruit or vegetable, tell fresh from stale."""
    root, classes = data_root(config, "FreshStale"), ["fresh", "stale"]
    return [
        _with_fifth_held_out(kind, {root / f"{name}_{kind}": n for n, name in enumerate(classes)})
        for kind in listed(config, _FRESHSTALE)
    ], classes
