"""Find image files and read them into one tensor."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from growkit.recipes.errors import DataError
from growkit.recipes.scenarios.tasks import Split
from PIL import Image, ImageOps

from growkit.apply.tensors import seeded
from growkit.errors import first_line

# Formats that Pillow may lack are listed too: a photo that can't be read is reported, and not passed over.
_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
Labelled = list[tuple[Path, int]]


def entries(folder: Path) -> list[Path]:
    """Without what operating systems leave behind, and with task2 before task10."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from error
    return sorted(found, key=lambda path: natural(path.name))


def natural(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())], name


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix)) and not path.is_dir()


def images_under(folder: Path) -> list[Path]:
    found = []
    for path in entries(folder):
        found += [path] if is_image(path) else images_under(path) if path.is_dir() else []
    return found


def class_images(folder: Path) -> list[Path]:
    if not (found := images_under(folder)):
        raise DataError(f"{folder} has no images; add some or remove the folder")
    return found


def hold_out(folder: Path, label: int) -> tuple[Labelled, Labelled]:
    """Where the user has no test set: a fifth of a class, the same whatever the run's seed."""
    files = class_images(folder)
    if len(files) < 2:
        raise DataError(f"{folder} has one image, and a class needs one to train on and one to test on")
    tested = set(torch.randperm(len(files), generator=seeded("test"))[: max(1, len(files) // 5)].tolist())
    train, test = (
        [(f, label) for i, f in enumerate(files) if (i in tested) is part] for part in (False, True)
    )
    return train, test


def _read(path: Path, side: int) -> np.ndarray:
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * side, 2 * side))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"can't read the image {path} ({first_line(error)}); mend or remove it") from error


def read_images(files: Sequence[tuple[Path, int]], side: int) -> Split:
    needed, free = len(files) * 3 * side**2, psutil.virtual_memory().available
    if needed > free:
        raise DataError(
            f"{len(files):,} images of side {side} take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of "
            "memory is free; lower image_size"
        )
    images = np.empty((len(files), 3, side, side), np.uint8)
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        for index, pixels in enumerate(pool.map(lambda item: _read(item[0], side), files)):
            images[index] = pixels.transpose(2, 0, 1)
    finally:
        pool.shutdown(cancel_futures=True)
    return Split(torch.from_numpy(images), torch.tensor([label for _, label in files]))
