"""A path through a model: an example, and whatever else decides which code runs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from growkit.integrations.libraries import is_users
from growkit.torch_private import RunningNorm, children_of, parameters_of
from growkit.trace.attributes import walk
from growkit.trace.branches import Branch, ForcedBranch
from growkit.trace.code import may_read_training
from growkit.trace.containers import map_tensors, output_tensors
from growkit.trace.example import Change, Example
from growkit.trace.modes import FixedNoise


class PathKind(Enum):
    """Where a path comes from."""

    GIVEN = auto()
    TRAINING = auto()  # a given one, in train mode
    VARIED = auto()  # a given one, with another argument, attribute, branch or size
    METHOD = auto()  # a method of the model, on guessed arguments
    INNER = auto()  # a method of a submodule, whose arguments may grow
    LAYER = auto()  # a submodule that no other path called


class Override(NamedTuple):
    """Another value for an attribute of some modules, or for an argument of their forward pass."""

    modules: tuple[str, ...]
    name: str | int
    value: Any


def training_modules(modules: list[tuple[str, nn.Module]]) -> tuple[str, ...]:
    """Name the modules that a path in train mode switches to it.

    BatchNorm and dropout treat each channel by itself in both modes, so they stay in eval mode.
    """

    def takes_part(module: nn.Module) -> bool:
        is_dropout = not (children_of(module) or parameters_of(module) or is_users(type(module)))
        return not is_dropout and not isinstance(module, RunningNorm)

    samples = {type(module): module for _, module in modules}
    kinds = {kind for kind, module in samples.items() if may_read_training(module)}
    return tuple(name for name, module in modules if type(module) in kinds and takes_part(module))


@dataclass(frozen=True, eq=False)
class Path:
    """One way through a model: an example, a mode, and any attribute, argument or branch that is forced."""

    example: Example
    kind: PathKind = PathKind.GIVEN
    # For messages: "decode()", or "forward with task=1".
    label: str = "the model"
    training: bool = False
    attribute: Override | None = None
    argument: Override | None = None
    # The branch that is forced.
    branch: Branch | None = None
    # The number of valid token ids for those inputs, by position, that the trace saw looked up in a table.
    vocabularies: dict[int, int] = field(default_factory=dict)

    def map(self, change: Change) -> Path:
        example, argument = self.example.map(change), self.argument
        argument = argument and argument._replace(value=map_tensors(argument.value, change))
        return replace(self, example=example, argument=argument)

    def following(self, successors: Callable[[str], list[str]]) -> Path:
        """Return the path for a model in which `successors` names each old module and its copies."""
        attribute, argument = (
            each and each._replace(modules=tuple(new for old in each.modules for new in successors(old)))
            for each in (self.attribute, self.argument)
        )
        return replace(self, attribute=attribute, argument=argument)

    def tensors(self) -> list[torch.Tensor]:
        return [*self.example.tensors(), *output_tensors(self.argument.value if self.argument else None)]

    def cloned(self) -> Path:
        return self.map(lambda tensor: tensor.detach().clone())

    def call(self, model: nn.Module, mode: Any = None) -> Any:
        """Run this path, inside `restoring(model)`. `mode` sees only the model's own operations."""
        with self._prepared(model), mode or nullcontext():
            return self.example.call(model)

    @contextmanager
    def _prepared(self, model: nn.Module) -> Iterator[None]:
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        for device in {tensor.device.index for tensor in self.tensors() if tensor.is_cuda}:
            torch.cuda.default_generators[device].manual_seed(0)
        for path in training_modules(walk(model)) if self.training else ():
            model.get_submodule(path).training = True
        if self.attribute:
            for module in map(model.get_submodule, self.attribute.modules):
                vars(module)[str(self.attribute.name)] = self.attribute.value
        with ExitStack() as stack:
            for module in map(model.get_submodule, self.argument.modules if self.argument else ()):
                stack.enter_context(module.register_forward_pre_hook(self._with_argument, with_kwargs=True))
            if self.training:
                stack.enter_context(FixedNoise())
            if self.branch:
                stack.enter_context(ForcedBranch(self.branch))
            yield

    def _with_argument(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        assert self.argument is not None
        _, name, value = self.argument
        if isinstance(name, int):
            return (*args[:name], value, *args[name + 1 :]), kwargs
        return args, {**kwargs, name: value}
