"""The user's own image folders: one folder for each task, or one set whose classes are dealt out to tasks."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import entries, is_image, natural, subfolders
from growkit.recipes.scenarios.images import Labelled, class_images, hold_out, read_images
from growkit.recipes.scenarios.tasks import ImageSet

_TEST_NAMES = ("test", "val", "valid", "validation")


def data_root(config: Config) -> Path:
    if config.data_dir is None:
        raise DataError(f"{config.scenario} is not downloaded for you; pass --data-dir")
    if not Path(config.data_dir).is_dir():
        raise DataError(f"{config.data_dir} is not a folder")
    return Path(config.data_dir)


def listed(config: Config, usual: Sequence[str]) -> list[str]:
    """The task folders that the user names, or the usual ones."""
    names = [name.strip() for name in config.folders.split(",")] if config.folders else list(usual)
    return names if config.groups or len(names) == 1 else names[: config.tasks]


def _parts(folder: Path) -> tuple[Path, Path | None]:
    """Where a set's training classes are, and its test classes if it has them."""
    inside = {path.name.lower(): path for path in subfolders(folder)}
    if "train" not in inside:
        return folder, None
    return inside["train"], next((inside[name] for name in _TEST_NAMES if name in inside), None)


def _class_name(folder: Path) -> str:
    # macOS and Linux spell accents differently.
    return unicodedata.normalize("NFC", folder.name)


def read_sets(folders: Sequence[Path], side: int) -> tuple[list[ImageSet], list[str]]:
    """A class name means the same class in every set."""
    parts = [_parts(folder) for folder in folders]
    classes = sorted({_class_name(path) for train, _ in parts for path in subfolders(train)}, key=natural)
    sets = []
    for folder, (train_folder, test_folder) in zip(folders, parts, strict=True):
        train: Labelled = []
        test: Labelled = []
        for path in subfolders(train_folder):
            label = classes.index(_class_name(path))
            kept, held = hold_out(path, label) if test_folder is None else (_labelled(path, label), [])
            train, test = train + kept, test + held
        for path in subfolders(test_folder) if test_folder else ():
            if _class_name(path) not in classes:
                raise DataError(f"{path} is a test class with no training folder of that name")
            test += _labelled(path, classes.index(_class_name(path)))
        if not train or not test:
            raise DataError(
                f"{test_folder if train else train_folder} needs a folder of images for each class"
            )
        sets.append(ImageSet(folder.name, read_images(train, side), read_images(test, side)))
    return sets, classes


def _labelled(folder: Path, label: int) -> Labelled:
    return [(file, label) for file in class_images(folder)]


def read_folders(config: Config) -> tuple[list[ImageSet], list[str]]:
    root = data_root(config)
    children = subfolders(root)
    holds_classes = all(any(map(is_image, entries(c))) or not subfolders(c) for c in children)
    if not config.folders and (_parts(root)[0] != root or holds_classes):
        return read_sets([root], config.image_size or 64)
    folders = [root / name for name in listed(config, [child.name for child in children])]
    sets, classes = read_sets(folders, config.image_size or 64)
    return [replace(source, is_task=True) for source in sets], classes
