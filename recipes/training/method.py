"""What the trainer asks of a method. Left as it is, that is plain fine-tuning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.scenarios.tasks import Loader, Scenario, Split
from growkit.recipes.training.augmentation import augmented
from growkit.recipes.training.loop import Learner
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.optimizers import make_optimizer
from torch import nn

from growkit.api.grow import expand, report
from growkit.reporting.report import Report
from growkit.sparse.state import State, section
from growkit.trace.example import Example

# Inputs are a tensor or an `Example`, and labels class numbers.
Batches = list[tuple[Any, torch.Tensor]]
REGISTERED: dict[str, type["Method"]] = {}


@dataclass(frozen=True)
class Setup:
    config: Config
    scenario: Scenario
    model: nn.Module
    machine: Machine
    pixels: Loader
    # A few inputs, for their shape and device.
    example: Any
    # The model as it was before any training or growth.
    fresh_model: Callable[[], nn.Module]
    # Whether the model has a checkpoint's weights, and `load_state` follows.
    resumes: bool = False


def logits(model: nn.Module, x: Any) -> torch.Tensor:
    """Call the model on a tensor or an `Example`, and take the logits from its result."""
    output = x.call(model) if isinstance(x, Example) else model(x)
    return getattr(output, "logits", output)


class Method(Learner):
    """A way to learn tasks in turn. Its `name` is a value of --method, and its `Settings` are flags."""

    name: ClassVar[str]
    Settings: ClassVar[type[Config]] = Config
    growths: ClassVar[tuple[str, ...]] = ("none", "widen", "lateral", "depth")
    # By the name of a preset, the settings that it has for this method.
    presets: ClassVar[dict[str, Any]] = {}
    # Attributes that hold tensors by name. They start empty, and go into checkpoints.
    stored: ClassVar[tuple[str, ...]] = ()
    # Whether a warm-up after growth trains more than the new entries.
    warms_up_whole = False
    # Whether training leaves the predictor as it is until a task ends.
    has_fixed_predictor = False
    # Whether `end_task` needs a sample of every class.
    needs_every_class = False
    # Whether the model may have no room for the first task already.
    grows_first = False
    # The SparseGrow of a method that has one, which knows the free capacity and grows as needed.
    sparse: Any = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if (taken := REGISTERED.get(cls.name)) and taken.__module__.startswith("growkit."):
                raise ConfigError(f"growkit has a method {cls.name!r} already; give yours another name")
            REGISTERED[cls.name] = cls

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        """Settings that suit the method better than the scenario's. `config` has those, and the user's."""
        return {}

    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, setup.model
        self.config: Any = setup.config
        self.epochs, self.optimizer = setup.config.epochs, make_optimizer(setup.config, setup.model)
        vars(self).update({name: {} for name in self.stored})
        # The model or its distributed wrapper, once training has begun.
        self.network: nn.Module | None = None
        # The classes that the loss covers, unless it is all of them.
        self.classes: torch.Tensor | None = None

    def training_data(self, task: int) -> Split:
        return self.setup.scenario.tasks[task].train()

    def begin_epoch(self, task: int, epoch: int | None, steps: int) -> None:
        """Prepare for an epoch. `steps` counts the whole task or, if `epoch` is None, the warm-up."""

    def inputs(self, images: torch.Tensor) -> Any:
        return self.setup.pixels(augmented(images, self.config.augment))

    def losses(self, images: torch.Tensor, labels: torch.Tensor) -> Iterator[torch.Tensor]:
        # The methods that replay store the batch as bytes, before augmentation.
        self.images, x = images, self.inputs(images)
        with self.setup.machine.autocast():
            loss = self.loss(self.network or self.model, x, labels)
        yield loss

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Compute a batch's loss. `network` is the model or its distributed wrapper, and is called once."""
        return self.task_loss(logits(network, x), y)

    def task_loss(self, output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.classes is not None:
            absent = output.new_full(output.shape[1:], -torch.inf).index_fill_(0, self.classes, 0)
            output = output + absent
        return nn.functional.cross_entropy(output, y)

    def end_task(self, sample: Callable[[], Batches]) -> None:
        """Keep what the method needs of the task that ends. `sample` gives some of its training data."""

    def grow(self, example: torch.Tensor, **options: Any) -> Report:
        expand(self.model, example, inplace=True, optimizer=self.optimizer, **options)
        return report(self.model)

    def predictor(self) -> nn.Module:
        """What answers for the finished tasks."""
        return self.model

    def final_model(self) -> nn.Module:
        """What the run writes at its end."""
        return self.predictor()

    def task_predictor(self, task: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """What gives the logits when the task is known, if that is not the predictor."""
        return None

    def used_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def extra_results(self, tests: Callable[[int], Batches]) -> dict[str, Any]:
        """Further entries for result.json. `tests` gives a task's test set."""
        return {}

    def state(self) -> tuple[State, dict[str, Any]]:
        """The tensors and the JSON notes that a checkpoint needs beside the model."""
        return {f"{name}/{key}": t for name in self.stored for key, t in getattr(self, name).items()}, {}

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        """Go on from what `state` gave. The model has its growth and weights by now."""
        vars(self).update({name: section(extras, name, self.setup.machine.device) for name in self.stored})
