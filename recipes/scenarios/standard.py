"""MNIST, Fashion-MNIST and CIFAR: from the user's folder, or else downloaded by torchvision."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError
from growkit.recipes.images.files import subfolders
from growkit.recipes.scenarios.folders import read_sets
from growkit.recipes.scenarios.tasks import ImageSet, Split
from torchvision import datasets

from growkit.errors import refusing


def _download(name: str) -> Path:
    cache = Path(torch.hub.get_dir()).parent / "growkit-data"
    with refusing(DataError, f"can't download {name}; pass --data-dir with a copy"):
        getattr(datasets, name)(cache, download=True)
    return cache


def _read_idx(path: Path, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """Read a file in MNIST's format, which may be gzipped, with one of torchvision's readers."""
    with (
        refusing(DataError, f"can't read {path} in MNIST's format"),
        tempfile.TemporaryDirectory() as scratch,
    ):
        if not path.is_file():
            datasets.utils.extract_archive(f"{path}.gz", scratch)
            path = Path(scratch, path.name)
        return read(str(path))


def read_mnist(config: Config) -> tuple[list[ImageSet], list[str]]:
    name = "FashionMNIST" if "fashion" in config.scenario else "MNIST"
    root = Path(config.data_dir or _download(name))
    # The two sets' files have the same names, so a folder of one must not pass for the other.
    is_other = name != "MNIST" and "MNIST" in (root.name, root.parent.name)
    places = [root / name / "raw", root / name, *([] if is_other else [root / "raw", root])]
    folder = next((place for place in places if any(place.glob("train-images-idx3-ubyte*"))), None)
    if folder is None:
        raise DataError(f"{name} is not in {root}: expected train-images-idx3-ubyte(.gz) in {places[0]}")
    splits = []
    for part in ("train", "t10k"):
        images = _read_idx(folder / f"{part}-images-idx3-ubyte", datasets.mnist.read_image_file)
        labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", datasets.mnist.read_label_file)
        if len(images) != len(labels) or labels.max() > 9:
            raise DataError(f"the {part} labels in {folder} do not belong to its {len(images)} images")
        splits.append(Split(images[:, None], labels))
    return [ImageSet(name, splits[0], splits[1])], [str(digit) for digit in range(10)]


def read_cifar(config: Config) -> tuple[list[ImageSet], list[str]]:
    """torchvision's copy, or image folders train/<class> and test/<class>."""
    count = 100 if config.scenario.endswith("100") else 10
    kind, name = getattr(datasets, f"CIFAR{count}"), f"CIFAR-{count}"
    root = Path(config.data_dir or _download(kind.__name__))
    if not (root / kind.base_folder).is_dir():
        places = [p for p in (root, *sorted(root.glob("[cC][iI][fF][aA][rR]*"))) if (p / "train").is_dir()]
        # One folder may hold both sets.
        fitting = [place for place in places if len(subfolders(place / "train")) == count]
        if not (fitting or (places and count == 10 and len(subfolders(places[0] / "train")) < 100)):
            raise DataError(
                f"{name} is not in {root}: expected {kind.base_folder}, or train and test folders of "
                f"{count} classes' images; unpack any archive first"
            )
        return read_sets((fitting or places)[:1])
    with refusing(DataError, f"the {name} files in {root} are incomplete or damaged; download them again"):
        parts = [kind(root, train=train) for train in (True, False)]
    images = [torch.from_numpy(part.data).permute(0, 3, 1, 2).contiguous() for part in parts]
    splits = [Split(x, torch.tensor(p.targets)) for x, p in zip(images, parts, strict=True)]
    return [ImageSet(name, splits[0], splits[1])], parts[0].classes
