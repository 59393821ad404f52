"""A folder of class folders, as the images of one lesson."""

from dataclasses import dataclass, field
from pathlib import Path

from growkit.recipes.checksums import key_of
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import (
    TEST_FOLDERS,
    class_name,
    entries,
    images_under,
    is_image,
    splits,
    subfolders,
)
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.images.reading import read_images

from growkit.errors import some


@dataclass
class Photos:
    """Only paths and hashes are kept in memory."""

    classes: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    # For each path: its place in `classes`, and a hash of its bytes.
    labels: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_photos(root: Path) -> Photos:
    """A class is a folder with an image that can be read, at any depth."""
    folders, photos, (train, _) = subfolders(root), Photos(), splits(root)
    # A class may be called train, too. That one has images of its own, or other classes beside it.
    is_split = all(folder.name.lower() in ("train", *TEST_FOLDERS) for folder in folders)
    if train != root and is_split and not any(map(is_image, entries(train))):
        raise DataError(f"{root} holds splits and not classes; give {train}")
    if loose := [path.name for path in entries(root) if is_image(path)]:
        photos.notes.append(f"These images are in no class folder, and were left out: {some(loose)}")
    labels: dict[str, int] = {}
    for folder in folders:
        hashed = {p: key for p in images_under(folder) if (key := _key(p, photos.skipped)) is not None}
        if not any(read_images([path], Preprocessing(size=8), photos.skipped)[1] for path in hashed):
            photos.notes.append(f"{folder} has no image that can be read, so it is not a class")
            continue
        photos.paths += hashed
        photos.keys += hashed.values()
        photos.labels += [labels.setdefault(class_name(folder), len(labels))] * len(hashed)
    photos.classes = list(labels)
    if not labels:
        cause = next(iter(photos.skipped.values()), "it needs a folder of images for each class")
        raise DataError(f"{root} has nothing to learn: {cause}")
    first: dict[int, int] = {}
    rows = zip(photos.paths, photos.keys, photos.labels, strict=True)
    if twice := [str(path) for path, key, label in rows if first.setdefault(key, label) != label]:
        photos.notes.append(f"The same image is in another class too: {some(twice)}")
    return photos


def _key(path: Path, skipped: dict[str, str]) -> int | None:
    try:
        if not path.is_file():
            raise OSError(0, "it is not a file, or is a link to nothing")
        return key_of(path.read_bytes())
    except OSError as error:
        skipped[str(path)] = f"can't read the image {path} ({error.strerror})"
        return None
