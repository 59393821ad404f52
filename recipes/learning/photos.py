"""Find labelled images: in a folder of class folders, a CSV file or a Dataset."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from growkit.recipes.errors import DataError
from growkit.recipes.images import files
from growkit.recipes.images.items import Source, image_key, source_of
from growkit.recipes.learning.label_table import read_labels
from torch.utils.data import Dataset, Subset

from growkit.errors import refusing, some
from growkit.store.files import PathLike

Labelled = PathLike | Dataset[Any]
# Files that lie beside photos, and are not worth a word.
_SIDECARS = {".aae", ".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml"}


class Photo(NamedTuple):
    source: Source
    label: str
    # A hash of the file's bytes.
    key: int


@dataclass
class Photos:
    """The labelled images that were found, as paths and hashes, with remarks on the rest."""

    items: list[Photo] = field(default_factory=list)
    # From the path of each unreadable image to the cause.
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(photo.label for photo in self.items))

    def note(self, text: str, things: list[Any]) -> None:
        if things:
            self.notes.append(f"{text}: {some(list(map(str, things)))}")

    def add_file(self, path: Path, label: str) -> None:
        try:
            self.items.append(Photo(path, unicodedata.normalize("NFC", label), files.file_key(path)))
        except DataError as error:
            self.skipped[str(path)] = str(error)


def find_photos(data: Labelled, split: str = "train") -> Photos:
    """List the images, with copies in one class left out. Of a data set's root, `split` is taken."""
    photos = Photos()
    if not isinstance(data, str | os.PathLike):
        _add_dataset(photos, data)
    elif os.path.isfile(data):
        rows = read_labels(Path(data))
        photos.note(
            "These rows have no label, and were left out", [path for path, label in rows if not label]
        )
        for path, label in rows:
            if label:
                photos.add_file(path, label)
    else:
        _add_folders(photos, _root_of_classes(Path(data), split, photos))
    if not photos.items:
        cause = next(iter(photos.skipped.values()), "it needs a folder of images for each class")
        raise DataError(
            f"{data if isinstance(data, str | os.PathLike) else 'the Dataset'} has no labelled image: {cause}"
        )
    firsts: dict[tuple[int, str], Photo] = {}
    copies = [
        photo.source
        for photo in photos.items
        if firsts.setdefault((photo.key, photo.label), photo) is not photo
    ]
    photos.items, labels = list(firsts.values()), dict[int, str]()
    photos.note("These are copies of other images, and count once", copies)
    twice = [
        photo.source for photo in photos.items if labels.setdefault(photo.key, photo.label) != photo.label
    ]
    photos.note("The same image is in another class too", twice)
    return photos


def _root_of_classes(root: Path, split: str, photos: Photos) -> Path:
    """The folder itself, or its train or test folder if it is a data set's root."""
    train, test = files.splits(root)
    if train == root or any(map(files.is_image, files.entries(train))):
        return root
    # A class may be called train, too. That one has no test folder beside it, but other classes.
    names = {folder.name for folder in files.subfolders(train)}
    others = [folder for folder in files.subfolders(root) if folder != train and files.images_under(folder)]
    if not test and any(
        names.isdisjoint(inner.name for inner in files.subfolders(other)) for other in others
    ):
        return root
    if not (chosen := train if split == "train" else test):
        raise DataError(f"{root} has no test folder beside {train.name}; give the folder of classes to score")
    photos.notes.append(f"{root} holds splits and not classes, so {chosen} was taken")
    return chosen


def _add_folders(photos: Photos, root: Path) -> None:
    """Add each subfolder's images, at any depth, as a class."""
    loose, others = [path.name for path in files.entries(root) if files.is_image(path)], []
    photos.note("These images are in no class folder, and were left out", loose)
    for folder in files.subfolders(root):
        count = len(photos.items)
        for path in files.files_under(folder):
            if files.is_image(path):
                photos.add_file(path, files.class_name(folder))
            elif path.suffix.lower() not in _SIDECARS:
                others.append(path)
        if len(photos.items) == count:
            photos.notes.append(f"{folder} has no image that can be read, so it is not a class")
    photos.note("These files have no image's suffix, and were left out", others)


def _add_dataset(photos: Photos, dataset: Any) -> None:
    """Add a Dataset's (image, label) items. A number is a place in its `classes`, if it has those."""
    whole = dataset
    while isinstance(whole, Subset):
        whole = whole.dataset
    for index, image, label in _items(dataset):
        if isinstance(label, Integral) and (names := getattr(whole, "classes", None)) is not None:
            if not 0 <= int(label) < len(names):
                raise DataError(
                    f"item {index} has the label {label}, and the Dataset has {len(names)} classes"
                )
            label = names[label]
        source = source_of(image, f"item {index}", lambda index=index: dataset[index][0])  # type: ignore[misc]
        if isinstance(source, Path):
            photos.add_file(source, str(label))
        else:
            photos.items.append(Photo(source, unicodedata.normalize("NFC", str(label)), image_key(image)))


def _items(dataset: Any) -> Iterator[tuple[int, Any, Any]]:
    with refusing(
        DataError, "the data must be a folder, a CSV file, or a Dataset of (image, label) with a length"
    ):
        for index in range(len(dataset)):
            image, label = dataset[index]
            label = label.item() if hasattr(label, "item") else label
            if not isinstance(label, Integral | str) or label == "":
                raise TypeError(f"item {index} has the label {label!r:.40}, not a name or a whole number")
            yield index, image, label
