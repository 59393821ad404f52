"""Read a scenario's sets, and arrange them as tasks."""

from dataclasses import replace

import torch
from growkit.recipes.checksums import checksum
from growkit.recipes.config.files import VERSION
from growkit.recipes.config.shared import DATASETS, Config
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.images.depth import levels_in
from growkit.recipes.images.files import listing_as
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.images.reading import read_images
from growkit.recipes.opening import Start, open_for_run
from growkit.recipes.scenarios.catalog import SCENARIOS
from growkit.recipes.scenarios.copies import without_copies
from growkit.recipes.scenarios.datasets import from_datasets
from growkit.recipes.scenarios.tasks import ImageSet, Scenario, Split, Task

from growkit.apply.tensors import seeded
from growkit.errors import some

_SCALINGS = {
    "signed": Preprocessing(mean=(0.5,), std=(0.5,)),
    "mnist": Preprocessing(mean=(0.1307,), std=(0.3081,)),
}


def start_of(config: Config) -> Start:
    """What the run's model brings, with a checksum of its weights."""
    if not config.is_pretrained:
        return Start()
    opened = open_for_run(config)
    weights = list(opened.model.state_dict().values())
    if not config.given.is_trained:
        # Its first weights belong to the seed, and seeds are averaged.
        weights = [torch.tensor(weight.shape) for weight in weights]
    return opened.start.model_copy(update={"checksum": checksum(weights)})


def build_scenario(config: Config, start: Start | None = None, version: int = VERSION) -> Scenario:
    """Read the data and make the tasks.

    A run that has begun gives `start`, as its model may be gone, and the `version` that it began with: up to
    version 2 copies were kept, and the checksum was that of all decoded images.
    """
    if config.scenario == DATASETS and not config.given.tasks:
        raise DataError("this run is on your own datasets; give those again")
    start = start or start_of(config)
    if config.scenario == DATASETS:
        forward = open_for_run(config).model.forward if config.is_pretrained else lambda x: x
        return from_datasets(config, start, forward)
    with listing_as(version):
        sets, classes = SCENARIOS[config.scenario].read(config)
    data = _checksum(sets)
    # A model's own classes keep their outputs, and new ones follow.
    outputs = start.classes + [name for name in classes if name not in start.classes]
    if len(outputs) < 2:
        raise DataError(f"{config.data_dir} has one class, {classes[0]}; a classifier needs two or more")
    labels = torch.tensor([outputs.index(name) for name in classes])
    sets = [_prepared(source, labels, config.validation) for source in sets]
    # Unchecked, as a run may have larger images than any pretrained model.
    reading = Preprocessing.model_construct(size=config.image_size, crop=1, squeeze=True)
    if version <= 2:
        data = _checksum(sets := [_decoded(source, reading) for source in sets])
    dealt = _dealt_out(sets, classes, outputs, config)
    if (config.tasks or 0) > len(dealt):
        raise ConfigError(f"{config.tasks} tasks were asked for, and the scenario has {len(dealt)}")
    dealt = [_limited(source, index, config) for index, source in enumerate(dealt[: config.tasks])]
    if version > 2:
        files = [
            source.files[key] for source in dealt if source.files for key in source.train.images.tolist()
        ]
        known = start.preprocessing.levels if start.classes and start.preprocessing else None
        reading = reading.model_copy(update={"levels": known or levels_in(files)})
    tasks = _tasks(dealt, reading, config)
    tasks, remarks = without_copies(tasks) if version > 2 else (tasks, {})
    preprocessing = _preprocessing(config, start, tasks[0].unpermuted_test.images)
    return Scenario(
        tasks, outputs, start, preprocessing.model_copy(update={"levels": reading.levels}), data, remarks
    )


def _tasks(dealt: list[ImageSet], reading: Preprocessing, config: Config) -> list[Task]:
    # Permuted tasks share their images, which are decoded once.
    distinct = {(id(source.train), id(source.test)): source for source in dealt}
    decoded, tasks = {key: _decoded(source, reading) for key, source in distinct.items()}, []
    for index, source in enumerate(dealt):
        images, order = decoded[id(source.train), id(source.test)], None
        if SCENARIOS[config.scenario].permutes:
            order = torch.randperm(
                images.train.images[0, 0].numel(), generator=seeded(config.seed, "permutation", index)
            )
        tasks.append(Task(source.name, images.train, images.test, order))
    return tasks


def _checksum(sets: list[ImageSet]) -> int:
    return checksum(t for s in sets for split in (s.train, s.test) for t in (split.images, split.labels))


def _decoded(source: ImageSet, reading: Preprocessing) -> ImageSet:
    """The set with its images as bytes, at the run's size."""

    def decode(split: Split) -> Split:
        images, side = split.images, reading.size
        if source.files:
            images = read_images([source.files[key] for key in images.tolist()], reading)[0]
        elif side and images.shape[2:] != (side, side):
            images = torch.nn.functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
        return Split(images.contiguous(), split.labels)

    return replace(source, train=decode(source.train), test=decode(source.test), files={})


def _prepared(source: ImageSet, labels: torch.Tensor, validates: bool) -> ImageSet:
    """Number the classes as the model does. For validation, a tenth of the training set is the test set."""
    train, test = (replace(split, labels=labels[split.labels]) for split in (source.train, source.test))
    if validates:
        order, count = torch.randperm(len(train), generator=seeded("validation")), max(1, len(train) // 10)
        train, test = train[order[count:]], train[order[:count]]
    return replace(source, train=train, test=test)


def _dealt_out(
    sets: list[ImageSet], classes: list[str], outputs: list[str], config: Config
) -> list[ImageSet]:
    """The images of each task."""
    entry, first = SCENARIOS[config.scenario], sets[0]

    def of_classes(names: list[str]) -> ImageSet:
        wanted = torch.tensor([outputs.index(name) for name in names])
        train, test = (s[torch.isin(s.labels, wanted).nonzero()[:, 0]] for s in (first.train, first.test))
        return replace(first, name=", ".join(names), train=train, test=test)

    if entry.permutes:
        return [replace(first, name=f"permutation {index + 1}") for index in range(config.tasks or 12)]
    if groups := config.groups or entry.groups:
        if len(sets) > 1:
            raise ConfigError(
                f"groups deal out the classes of one set, and there are {len(sets)} task folders"
            )
        return [of_classes(_names(group, classes)) for group in groups.split("/")]
    if config.scenario != "folders" or len(sets) > 1 or (first.is_task and not config.tasks):
        return sets
    if not config.tasks or config.tasks > len(classes):
        raise ConfigError(
            f"{config.data_dir} is one set of {len(classes)} classes; say how to deal them out, with "
            f"--tasks (at most {len(classes)}) or --groups"
        )
    shares = torch.arange(len(classes)).tensor_split(config.tasks)
    return [of_classes([classes[number] for number in share]) for share in shares]


def _names(group: str, classes: list[str]) -> list[str]:
    """The classes in one of `--groups`. A word is a class's name or, failing that, its number."""
    known = {str(number): name for number, name in enumerate(classes)} | {name: name for name in classes}
    words = [word.strip() for word in group.split(",")]
    if unknown := [word for word in words if word not in known]:
        raise ConfigError(f"groups names the class {unknown[0]!r}, and the classes are {some(classes, 12)}")
    return [known[word] for word in words]


def _limited(source: ImageSet, index: int, config: Config) -> ImageSet:
    """A task's images, cut down to `train_size` and `test_size`."""

    def limited(split: Split, limit: int | None, part: str) -> Split:
        order = torch.randperm(len(split), generator=seeded(config.seed, part, index))
        return split if limit is None or limit >= len(split) else split[order[:limit].sort().values]

    if len(source.train) < 2 or not len(source.test):
        raise DataError(f"task {source.name!r} needs at least two training images and one test image")
    train = limited(source.train, config.train_size, "train")
    return replace(source, train=train, test=limited(source.test, config.test_size, "test"))


def _preprocessing(config: Config, start: Start, images: torch.Tensor) -> Preprocessing:
    """Choose the scaling. The images get as many channels as it has, unless it suits any number."""
    own = start.preprocessing if config.pixels == "model" else None
    scaling = own or _SCALINGS.get(config.pixels, Preprocessing())
    copies = 1 if own or len(scaling.mean) > 1 else images.shape[1]
    whole = {"size": images.shape[-1], "crop": 1.0, "squeeze": True, "interpolation": "bilinear"}
    return scaling.model_copy(update={"mean": scaling.mean * copies, "std": scaling.std * copies, **whole})
