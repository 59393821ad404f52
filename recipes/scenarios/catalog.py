"""Each scenario: its name, its reader, and its defaults, which were chosen on held-out training images."""

from collections.abc import Callable
from typing import Any, NamedTuple

from growkit.recipes.config.shared import DATASETS, Config
from growkit.recipes.scenarios.domainnet import read_domainnet
from growkit.recipes.scenarios.folders import read_folders, read_freshstale
from growkit.recipes.scenarios.standard import read_cifar, read_mnist
from growkit.recipes.scenarios.tasks import ImageSet


class Entry(NamedTuple):
    # Gives the image sets and the names of the classes.
    read: Callable[[Config], tuple[list[ImageSet], list[str]]]
    defaults: dict[str, Any]
    # The classes of each task, unless each set is a task.
    groups: str | None = None
    permutes: bool = False


def _in_order(tasks: int, size: int) -> str:
    return "/".join(",".join(str(task * size + index) for index in range(size)) for task in range(tasks))


_DIGITS = {"batch_size": 128, "pixels": "mnist"}
_FASHION = {**_DIGITS, "pixels": "signed"}
_PHOTOS = {"model": "resnet18", "epochs": 10, "image_size": 64, "samples": 1000}
# The protocol of Buzzega et al. 2020.
_SPLIT_CIFAR = {**_PHOTOS, "image_size": 32, "epochs": 50, "batch_size": 32, "augment": "crop-flip"}
_PAPER_DIGITS = "0,1,2/2,3,4,5/0,3,6,7/6,8,9"
SCENARIOS = {
    "permuted-mnist": Entry(read_mnist, {**_DIGITS, "tasks": 12}, permutes=True),
    "permuted-fashion-mnist": Entry(read_mnist, {**_FASHION, "tasks": 12}, permutes=True),
    "class-mnist": Entry(read_mnist, {**_DIGITS, "epochs": 3}, _PAPER_DIGITS),
    "class-fashion-mnist": Entry(read_mnist, {**_FASHION, "epochs": 3}, _PAPER_DIGITS),
    "class-cifar10": Entry(read_cifar, {**_PHOTOS, "image_size": 32}, "0,1,2,3,4/0,5,6,7/2,5,8/8,9"),
    "split-cifar10": Entry(read_cifar, _SPLIT_CIFAR, _in_order(5, 2)),
    "split-cifar100": Entry(read_cifar, _SPLIT_CIFAR, _in_order(10, 10)),
    "freshstale": Entry(read_freshstale, _PHOTOS),
    "domainnet": Entry(read_domainnet, _PHOTOS),
    "folders": Entry(read_folders, {**_PHOTOS, "batch_size": 32}),
    # The user's own, which are not read as image sets.
    DATASETS: Entry(lambda _: ([], []), {"batch_size": 32, "samples": 2000}),
}
