"""Read a scenario's sets, and arrange them as tasks."""

import zlib
from dataclasses import replace

import torch
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.scenarios.catalog import SCENARIOS
from growkit.recipes.scenarios.start import Start, start_of
from growkit.recipes.scenarios.tasks import ImageSet, Scenario, Task

from growkit.apply.tensors import seeded
from growkit.errors import some


def build_scenario(config: Config, start: Start | None = None) -> Scenario:
    start = start or start_of(config)
    entry = SCENARIOS[config.scenario]
    sets, classes = entry.read(config)
    # A model's own classes keep their outputs, and new ones follow.
    outputs = start.classes + [name for name in classes if name not in start.classes]
    if len(outputs) < 2:
        raise DataError(f"{config.data_dir} has one class, {classes[0]}; a classifier needs two or more")
    if config.validation:
        sets = [_for_validation(source) for source in sets]
    groups = config.groups or entry.groups
    if entry.permutes:
        tasks = [_permuted(sets[0], index, config.seed) for index in range(config.tasks or 12)]
    elif groups:
        if len(sets) > 1:
            raise ConfigError(
                f"groups deal out the classes of one set, and there are {len(sets)} task folders"
            )
        tasks = [_of_classes(sets[0], _numbers(group, classes), classes) for group in groups.split("/")]
    elif config.scenario == "folders" and len(sets) == 1 and (config.tasks or not sets[0].is_task):
        if not config.tasks or config.tasks > len(classes):
            raise ConfigError(
                f"{config.data_dir} is one set of {len(classes)} classes; say how to deal them out, with "
                f"--tasks (at most {len(classes)}) or --groups"
            )
        shares = torch.arange(len(classes)).tensor_split(config.tasks)
        tasks = [_of_classes(sets[0], share.tolist(), classes) for share in shares]
    else:
        tasks = [_whole(source) for source in sets]
    if (config.tasks or 0) > len(tasks):
        raise ConfigError(f"{config.tasks} tasks were asked for, and the scenario has {len(tasks)}")
    tasks = [_limited(task, index, config) for index, task in enumerate(tasks[: config.tasks])]
    if start.classes:
        labels = torch.tensor([outputs.index(name) for name in classes])
        renumbered = {id(source): _renumbered(source, labels) for source in sets}
        tasks = [replace(task, source=renumbered[id(task.source)]) for task in tasks]
    return Scenario(tasks, outputs, start)


def _renumbered(source: ImageSet, labels: torch.Tensor) -> ImageSet:
    train, test = (replace(split, labels=labels[split.labels]) for split in (source.train, source.test))
    return replace(source, train=train, test=test)


def _for_validation(source: ImageSet) -> ImageSet:
    order = torch.randperm(len(source.train), generator=seeded("validation"))
    count = max(1, len(order) // 10)
    return replace(source, train=source.train[order[count:]], test=source.train[order[:count]])


def _whole(source: ImageSet) -> Task:
    return Task(source.name, source, torch.arange(len(source.train)), torch.arange(len(source.test)))


def _permuted(source: ImageSet, index: int, seed: int) -> Task:
    order = torch.randperm(source.train.images[0, 0].numel(), generator=seeded(seed, "permutation", index))
    return replace(_whole(source), name=f"permutation {index + 1}", permutation=order)


def _numbers(group: str, classes: list[str]) -> list[int]:
    """A word is a class's name or, failing that, its number."""
    known = {
        **{str(number): number for number in range(len(classes))},
        **{n: i for i, n in enumerate(classes)},
    }
    words = [word.strip() for word in group.split(",")]
    if unknown := [word for word in words if word not in known]:
        raise ConfigError(f"groups names the class {unknown[0]!r}, and the classes are {some(classes, 12)}")
    return [known[word] for word in words]


def _of_classes(source: ImageSet, numbers: list[int], classes: list[str]) -> Task:
    train, test = (
        torch.isin(s.labels, torch.tensor(numbers)).nonzero()[:, 0] for s in (source.train, source.test)
    )
    return Task(", ".join(classes[number] for number in numbers), source, train, test)


def _limited(task: Task, index: int, config: Config) -> Task:
    def sample(rows: torch.Tensor, limit: int | None, part: str) -> torch.Tensor:
        if limit is None or limit >= len(rows):
            return rows
        return rows[
            torch.randperm(len(rows), generator=seeded(config.seed, part, index))[:limit].sort().values
        ]

    if len(task.train_rows) < 2 or not len(task.test_rows):
        raise DataError(f"task {task.name!r} needs at least two training images and one test image")
    train, test = (
        sample(task.train_rows, config.train_size, "train"),
        sample(task.test_rows, config.test_size, "test"),
    )
    return replace(task, train_rows=train, test_rows=test)


def fingerprint(scenario: Scenario) -> int:
    """A checksum of the data, so that a run is never continued or scored on other images unawares."""
    checksum = 0
    for source in {id(task.source): task.source for task in scenario.tasks}.values():
        for tensor in (source.train.images, source.train.labels, source.test.images, source.test.labels):
            checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
    return checksum
