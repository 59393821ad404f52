"""What every kind of growth has to offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import nn

from growkit.apply.modules import resize
from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.plan.request import Request
from growkit.plan.resizing import Resizing
from growkit.trace import attributes
from growkit.trace.example import Example

if TYPE_CHECKING:
    from growkit.steps._trial import Growth, Trial

KINDS: dict[str, type[Step]] = {}


class Step(Resizing, ABC):
    """One growth, as a frozen dataclass with no weight values. It may resize tensors, add modules, or both.

    A subclass that sets `kind` is thereby a `strategy` of `expand`, and a kind of step in checkpoints.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    def check(cls, request: Request) -> None:
        """Refuse options that mean nothing to this kind, before any work is done."""

    @classmethod
    @abstractmethod
    def propose(cls, trial: Trial) -> Growth:
        """Plan the step for `trial.request`, and prove it: `return trial.prove(step)`."""

    @abstractmethod
    def encode(self) -> dict[str, Any]:
        """The step as JSON, apart from its kind."""

    @classmethod
    @abstractmethod
    def decode(cls, data: dict[str, Any]) -> Self:
        """Raises ValueError, LookupError or TypeError for anything malformed: a file is not trusted."""

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        """Change the unwrapped `model` itself; `tensors` are those that the step has resized."""
        resize(model, self, tensors)

    def added(self, model: nn.Module) -> list[str]:
        """The modules or parameters that the step, as its latest, has added to the model."""
        return []

    def extended(self) -> list[str]:
        """The layers that the report lists."""
        return []

    def hooked(self) -> list[str]:
        """The layers that the step gives a forward hook."""
        return []

    def without(self, names: Collection[str]) -> Self:
        """The step for a model in which these tensors, attributes and hooked layers have been replaced."""
        tensors = {name: growth for name, growth in self.tensors.items() if name not in names}
        attributes = {path: change for path, change in self.attributes.items() if path not in names}
        return replace(self, tensors=tensors, attributes=attributes)

    def describe(self) -> str:
        """A line for the report."""
        return ""

    def renamed(self, name: str) -> str:
        """The name that a tensor has after the step."""
        return name

    def source_of(self, name: str) -> str:
        """The parameter that a new one is a copy of, or else itself. Both names are from after the step."""
        return name

    def overwritten(self) -> list[str]:
        """Tensors that get new values and keep their shape."""
        return []

    def least_size(self, model: nn.Module) -> int:
        """How many numbers `install` would add at least, so that a file can't ask for absurdly many."""
        return 0

    def revert_config(self, holder: nn.Module) -> None:
        """Take the step out of `holder.config`."""
        for path, (old, _) in self.attributes.items():
            if path.startswith("config."):
                attributes.write(holder, path, old)

    def replanned(self, model: nn.Module, example: Example) -> Self:
        """The same step for another class with the same weights."""
        return self

    def added_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        added = tuple(f"{path}." for path in self.added(model))
        return {name: p for name, p in model.named_parameters() if f"{name}.".startswith(added)}

    def new_entries(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """For each parameter of the grown model, which entries the step made."""
        added, masks = self.added_parameters(model), {}
        for name, parameter in model.named_parameters():
            mask = masks[name] = torch.full_like(parameter, name in added, dtype=torch.bool)
            for axis in self.tensors[name].axes if name in self.tensors else ():
                mask.movedim(axis.axis, 0)[axis.new_positions()] = True
        return masks

    def carry(self, name: str, tensor: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """A tensor shaped as `name` was before the step, in the shape that it has after."""
        return carry_tensor(tensor, self.tensors[name], fill) if name in self.tensors else tensor


def kind_of(request: Request) -> type[Step]:
    if not isinstance(request.strategy, str) or request.strategy not in KINDS:
        raise RequestError(f"unknown strategy {request.strategy!r}; choose from {', '.join(KINDS)}")
    KINDS[request.strategy].check(request)
    return KINDS[request.strategy]


def decode_step(data: dict[str, Any]) -> Step:
    if data["kind"] not in KINDS:
        raise ValueError(f"unknown kind of step {data['kind']!r}")
    return KINDS[data["kind"]].decode(data)


def count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
