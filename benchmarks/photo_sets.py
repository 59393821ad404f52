"""The image folders of the benchmarks of `growkit learn`, and where their results go."""

import gzip
import json
import random
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

RESULTS = Path(__file__).parent / "results" / "photos.jsonl"
FASHION = Path("/usr/share/datasets/fashion-mnist")
SIZE = 128
# Images a class in each domain.
DOMAIN_IMAGES = {"train": 200, "test": 50}


def record(**result: object) -> None:
    line = json.dumps({key: round(v, 4) if isinstance(v, float) else v for key, v in result.items()})
    print(line, flush=True)
    with RESULTS.open("a") as file:
        file.write(line + "\n")


def prepared(name: str, data: Path, work: Path) -> Path:
    """A folder with train and test classes: "cifar100", or "domains" with three sets of ten."""
    root = work / name
    if root.exists():
        return root
    archive = "cifar100-subset" if name == "cifar100" else "cifar10-subset"
    with tarfile.open(data / f"{archive}.tar.xz") as file:
        file.extractall(work, filter="data")
    if name == "domains":
        for split, count in DOMAIN_IMAGES.items():
            for folder in list((work / archive / split).iterdir()):
                for extra in sorted(folder.iterdir())[count:]:
                    extra.unlink()
                folder.rename(folder.with_name(f"3 cifar {folder.name}"))
            _write_idx(FASHION, split, count, work / archive / split, "1 fashion")
            _write_idx(data / "MNIST" / "raw", split, count, work / archive / split, "2 mnist")
    return (work / archive).rename(root)


def _write_idx(source: Path, split: str, count: int, target: Path, prefix: str) -> None:
    stem = "train" if split == "train" else "t10k"
    images, labels = (
        np.frombuffer(
            gzip.decompress((source / f"{stem}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset
        )
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for label in range(10):
        (folder := target / f"{prefix} {label}").mkdir()
        for row in np.flatnonzero(labels == label)[:count]:
            Image.fromarray(images.reshape(-1, 28, 28)[row]).save(folder / f"{row}.png")


def lessons(root: Path, order: int, work: Path) -> list[Path]:
    """Folders that link to ten classes each. Order 0 is alphabetical, and any other seeds a shuffle."""
    classes, folders = sorted((root / "train").iterdir()), []
    if order:
        random.Random(order).shuffle(classes)
    for begin in range(0, len(classes), 10):
        folders.append(work / f"lesson-{begin // 10 + 1}")
        folders[-1].mkdir(parents=True)
        for source in classes[begin : begin + 10]:
            (folders[-1] / source.name).symlink_to(source.absolute())
    return folders
