"""A path through a model: an example, and whatever else decides which code runs."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from growkit.trace.containers import map_tensors, output_tensors
from growkit.trace.example import Change, Example
from growkit.trace.modes import FixedNoise, ForcedBranch


class PathKind(Enum):
    """How a path was come by."""

    GIVEN = auto()
    TRAINING = auto()  # a given one, in train mode
    VARIED = auto()  # a given one, with another argument, attribute, branch or size
    METHOD = auto()  # a method of the model, on guessed arguments
    INNER = auto()  # a method of a submodule, whose arguments may grow
    LAYER = auto()  # a submodule that no other path called


class Override(NamedTuple):
    """Another value for an attribute of a module, or for an argument of its forward pass."""

    module: str
    name: str | int
    value: Any


@dataclass(frozen=True, eq=False)
class Path:
    example: Example
    kind: PathKind = PathKind.GIVEN
    # For messages: "decode()", or "forward with task=1".
    label: str = "the model"
    # The modules that are in train mode.
    training: tuple[str, ...] = ()
    attribute: Override | None = None
    argument: Override | None = None
    # Which conversion of a tensor to a truth value is overruled, and how.
    branch: tuple[int, bool] | None = None
    # The number of valid token ids for those inputs, by position, that the trace saw looked up in a table.
    vocabularies: dict[int, int] = field(default_factory=dict)

    def map(self, change: Change) -> Path:
        example, argument = self.example.map(change), self.argument
        argument = argument and argument._replace(value=map_tensors(argument.value, change))
        return replace(self, example=example, argument=argument)

    def tensors(self) -> list[torch.Tensor]:
        return [*self.example.tensors(), *output_tensors(self.argument.value if self.argument else None)]

    def cloned(self) -> Path:
        return self.map(lambda tensor: tensor.detach().clone())

    def call(self, model: nn.Module, mode: Any = None) -> Any:
        """Only inside `restoring(model)`. `mode` sees the model's own operations alone."""
        with self._prepared(model), mode or nullcontext():
            return self.example.call(model)

    @contextmanager
    def _prepared(self, model: nn.Module) -> Iterator[None]:
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        for device in {tensor.device.index for tensor in self.tensors() if tensor.is_cuda}:
            torch.cuda.default_generators[device].manual_seed(0)
        for path in self.training:
            model.get_submodule(path).training = True
        if self.attribute:
            vars(model.get_submodule(self.attribute.module))[str(self.attribute.name)] = self.attribute.value
        with ExitStack() as stack:
            if self.argument:
                module = model.get_submodule(self.argument.module)
                stack.enter_context(module.register_forward_pre_hook(self._with_argument, with_kwargs=True))
            if self.training:
                stack.enter_context(FixedNoise())
            if self.branch:
                stack.enter_context(ForcedBranch(*self.branch))
            yield

    def _with_argument(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        assert self.argument is not None
        _, name, value = self.argument
        if isinstance(name, int):
            return (*args[:name], value, *args[name + 1 :]), kwargs
        return args, {**kwargs, name: value}
