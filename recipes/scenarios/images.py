"""Read labelled image files into one tensor."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import images_under
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.images.reading import read_image
from growkit.recipes.scenarios.tasks import Split

from growkit.apply.tensors import seeded

Labelled = list[tuple[Path, int]]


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


def read_images(files: Sequence[tuple[Path, int]], side: int) -> Split:
    needed, free = len(files) * 3 * side**2, psutil.virtual_memory().available
    if needed > free:
        raise DataError(
            f"{len(files):,} images of side {side} take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of "
            "memory is free; lower image_size"
        )
    images = np.empty((len(files), 3, side, side), np.uint8)
    # Unchecked, as a run may have larger images than any pretrained model.
    whole = Preprocessing.model_construct(size=side, crop=1, squeeze=True)
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        for index, pixels in enumerate(pool.map(lambda item: read_image(item[0], whole), files)):
            images[index] = pixels.transpose(2, 0, 1)
    finally:
        pool.shutdown(cancel_futures=True)
    return Split(torch.from_numpy(images), torch.tensor([label for _, label in files]))
