"""Tasks from the user's own torch Datasets.

A split holds the numbers of its samples, and each batch is loaded when it is needed. So a dataset's own
transforms run in every epoch, and a replay buffer or a checkpoint holds no sample.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from growkit.recipes.checksums import checksum, key_of
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError, DataError
from growkit.recipes.opening import Start
from growkit.recipes.scenarios.copies import without_copies
from growkit.recipes.scenarios.tasks import Scenario, Split, Task
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, default_collate

from growkit.apply.tensors import seeded
from growkit.errors import refusing
from growkit.sparse.batches import Batch, read_batch

_MOST_CLASSES = 100_000


def collate_padded(samples: Sequence[Any]) -> Any:
    """Stack samples as a DataLoader does, and pad sequences of different lengths with zeros at their end."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate_padded([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(collate_padded, zip(*samples, strict=True)))
    if isinstance(first, list) and not all(isinstance(item, int | float) for item in first):
        return collate_padded([tuple(sample) for sample in samples])
    if not isinstance(first, torch.Tensor | numpy.ndarray | numpy.number | list | int | float):
        return default_collate(list(samples))
    tensors = [torch.as_tensor(sample) for sample in samples]
    is_even = len({tensor.shape for tensor in tensors}) == 1
    return torch.stack(tensors) if is_even else pad_sequence(tensors, batch_first=True)


@contextmanager
def _seeded_as_torch() -> Iterator[None]:
    """Let transforms that draw from Python or numpy follow torch's seed, so that a run can be repeated."""
    states, seed = (random.getstate(), numpy.random.get_state()), int(torch.randint(2**31, ()))
    random.seed(seed)
    numpy.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


class Samples:
    """The samples of all of a run's datasets, by number."""

    def __init__(
        self, datasets: Sequence[Any], collate: Callable[[Any], Any] | None, forward: Callable[..., Any]
    ) -> None:
        self.all: ConcatDataset[Any] = ConcatDataset(datasets)
        self.collate, self.forward = collate or collate_padded, forward

    def numbers_of(self, dataset: int) -> torch.Tensor:
        return torch.arange(*[0, *self.all.cumulative_sizes][dataset : dataset + 2])

    def _batch(self, numbers: Sequence[int]) -> Batch:
        with refusing(DataError, "can't make a batch of the datasets' samples; see collate_fn"):
            return read_batch(self.collate([self.all[number] for number in numbers]), self.forward)

    def inputs(self, numbers: torch.Tensor, device: torch.device | str = "cpu") -> Any:
        """Load a batch for the model: a tensor if that is all that it takes, and else an `Example`."""
        with _seeded_as_torch():
            inputs = self._batch(numbers.tolist()).inputs
        inputs = inputs.map(lambda t: (t.float() if t.is_floating_point() else t).to(device))
        is_plain = len(inputs.args) == 1 and not inputs.kwargs and torch.is_tensor(inputs.args[0])
        return inputs.args[0] if is_plain else inputs

    def survey(self, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Load each of these samples once, and return their class numbers and hashes."""
        labels, keys = [], []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            with _seeded_as_torch():
                for inputs, classes in (self._batch([number]) for number in numbers.tolist()):
                    if classes is None or len(classes) != 1 or not 0 <= int(classes) < _MOST_CLASSES:
                        raise DataError(
                            "each sample needs one class number, from 0 on: as (inputs, number), or in a "
                            "dict under labels"
                        )
                    labels.append(int(classes))
                    data = (t.flatten().contiguous().view(torch.uint8).numpy() for t in inputs.tensors())
                    keys.append(key_of(b"".join(part.tobytes() for part in data)))
        return torch.tensor(labels), torch.tensor(keys)


def checked_pairs(tasks: Any) -> list[tuple[Any, Any]]:
    """Return the training and test set of each task, or refuse what is not a list of those."""
    pairs = list(tasks) if isinstance(tasks, list | tuple) else []
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ConfigError("give the tasks as a list with a pair (train_set, test_set) for each")
    for dataset in (dataset for pair in pairs for dataset in pair):
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, torch.Tensor | str | torch.utils.data.IterableDataset):
            raise ConfigError(
                f"a task needs Datasets with a length and an index, such as a TensorDataset; got a "
                f"{type(dataset).__name__}"
            )
    return [tuple(pair) for pair in pairs]


def _class_names(datasets: Sequence[Any], count: int) -> list[str]:
    """The names that the datasets have for their classes, or else numbers."""
    found = set()
    for dataset in datasets:
        while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
            dataset = dataset.dataset
        if names := tuple(map(str, getattr(dataset, "classes", ()))):
            # Then the transform gives the numbers their meaning.
            found.add(() if getattr(dataset, "target_transform", None) else names)
    if () not in found and len(found) > 1 and any(max(found, key=len)[: len(n)] != n for n in found):
        raise DataError(
            "the datasets give one number to different classes, as ImageFolders with other folders do. "
            "Take Subsets of one dataset, or run the scenario folders, which goes by the names"
        )
    names = max(found, key=len) if found and () not in found else ()
    return [*names, *map(str, range(len(names), count))]


def from_datasets(config: Config, start: Start, forward: Callable[..., Any]) -> Scenario:
    """Make the scenario of the datasets that were given. `forward` says how the model takes a batch."""
    pairs = config.given.tasks[: config.tasks]
    if (config.tasks or 0) > len(pairs):
        raise ConfigError(f"{config.tasks} tasks were asked for, and there are {len(pairs)}")
    datasets = [dataset for pair in pairs for dataset in pair]
    samples, keys, tasks = Samples(datasets, config.given.collate, forward), dict[int, int](), []

    def split(numbers: torch.Tensor, limit: int | None, *seed: Any) -> Split:
        chosen = torch.randperm(len(numbers), generator=seeded(config.seed, *seed))[:limit].sort().values
        labels, own = samples.survey(numbers[chosen])
        keys.update(zip(numbers[chosen].tolist(), own.tolist(), strict=True))
        return Split(numbers[chosen], labels)

    for index in range(len(pairs)):
        train, test = samples.numbers_of(2 * index), samples.numbers_of(2 * index + 1)
        if config.validation:
            order = train[torch.randperm(len(train), generator=seeded("validation"))]
            test, train = order.tensor_split([max(1, len(train) // 10)])
        if len(train) < 2 or not len(test):
            raise DataError(f"task {index + 1} needs at least two training samples and one test sample")
        parts = split(train, config.train_size, "train", index), split(test, config.test_size, "test", index)
        tasks.append(Task(f"task {index + 1}", *parts))
    count = max(int(part.labels.max()) + 1 for task in tasks for part in (task.train(), task.test))
    # A limit takes other samples for each seed, so the checksum is of some that it does not choose.
    marks = [samples.numbers_of(number) for number in range(len(datasets))]
    data = checksum(t for n in marks for t in (n[-1:], *samples.survey(n[:: max(len(n) // 64, 1)])))
    tasks, remarks = without_copies(tasks, lambda numbers: [keys[number] for number in numbers.tolist()])
    return Scenario(tasks, _class_names(datasets, max(count, 2)), start, samples, data, remarks)
