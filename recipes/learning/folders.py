"""A folder of class folders, as the images of one lesson."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import entries, images_under, is_image, subfolders
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.images.reading import read_image

from growkit.errors import some

_SPLITS = {"train", "test", "val", "valid", "validation"}


def as_text(name: str) -> str:
    """A file's name may have bytes that are not UTF-8, which no table or JSON can hold."""
    return os.fsencode(name).decode(errors="backslashreplace")


def read_pixels(
    paths: Iterable[str], preprocessing: Preprocessing, skipped: dict[str, str]
) -> tuple[torch.Tensor, list[int]]:
    """N×3×S×S values in [0, 1], and which of the paths those are. `skipped` gets the others' causes."""

    def read(path: str) -> np.ndarray | None:
        try:
            return read_image(Path(path), preprocessing)
        except DataError as error:
            skipped[path] = str(error)
            return None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = {index: image for index, image in enumerate(pool.map(read, paths)) if image is not None}
    pixels = np.array(list(images.values()), np.uint8).reshape(-1, preprocessing.size, preprocessing.size, 3)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255, list(images)


@dataclass
class Photos:
    """Only paths and hashes are kept in memory."""

    classes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    # For each path: its place in `classes`, and a hash of its bytes.
    labels: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_photos(root: Path) -> Photos:
    """A class is a folder with an image that can be read, at any depth."""
    folders, photos = _class_folders(root), Photos()
    if loose := [path.name for path in entries(root) if is_image(path)]:
        photos.notes.append(f"These images are in no class folder, and were left out: {some(loose)}")
    labels: dict[str, int] = {}
    for folder in folders:
        # macOS and Linux spell accents differently.
        name = unicodedata.normalize("NFC", as_text(folder.name))
        hashed = {str(p): key for p in images_under(folder) if (key := _key(p, photos.skipped)) is not None}
        if not any(read_pixels([path], Preprocessing(size=8), photos.skipped)[1] for path in hashed):
            photos.notes.append(f"{folder} has no image that can be read, so it is not a class")
            continue
        photos.paths += hashed
        photos.keys += hashed.values()
        photos.labels += [labels.setdefault(name, len(labels))] * len(hashed)
    photos.classes = list(labels)
    if not labels:
        cause = next(iter(photos.skipped.values()), "it needs a folder of images for each class")
        raise DataError(f"{root} has nothing to learn: {cause}")
    first: dict[int, int] = {}
    rows = zip(photos.paths, photos.keys, photos.labels, strict=True)
    if twice := [path for path, key, label in rows if first.setdefault(key, label) != label]:
        photos.notes.append(f"The same image is in another class too: {some(twice)}")
    return photos


def _class_folders(root: Path) -> Sequence[Path]:
    folders = subfolders(root)
    splits = [folder for folder in folders if folder.name.casefold() in _SPLITS and subfolders(folder)]
    train = next((folder for folder in splits if folder.name.casefold() == "train"), None)
    # A class may be called train, too. That one has images of its own, or other classes beside it.
    if train and len(splits) == len(folders) and not any(map(is_image, entries(train))):
        raise DataError(f"{root} holds splits and not classes; give {train}")
    return folders


def _key(path: Path, skipped: dict[str, str]) -> int | None:
    try:
        if not path.is_file():
            raise OSError(0, "it is not a file, or is a link to nothing")
        with path.open("rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)
    except OSError as error:
        skipped[str(path)] = f"can't read the image {path} ({error.strerror})"
        return None
