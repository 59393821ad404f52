"""What a model remembers of its growth, so that it can be saved and rebuilt.

It is kept on the model as one JSON string: copying or pickling the model then needs no growkit.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.limits import MAX_INPUT_ENTRIES
from growkit.pipeline.new_entries import Slabs, slabs_of
from growkit.steps import Plan, decode_plan
from growkit.trace.example import Example

_ATTRIBUTE = "_growkit_history"


@dataclass(frozen=True)
class Architecture:
    """A model that a library can build by name, at its size before any growth."""

    library: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    # The name was guessed from the weights, and these others fit them too.
    inferred: bool = False
    alternatives: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        texts = (self.library, self.name, *self.alternatives)
        if not all(isinstance(text, str) for text in texts) or not isinstance(self.options, dict):
            raise TypeError("an architecture is made of names and a dictionary of options")

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"


@dataclass(frozen=True)
class InputSpec:
    keyword: str | None
    shape: list[int]
    is_float: bool

    def __post_init__(self) -> None:
        if not isinstance(self.keyword, str | None):
            raise TypeError(f"{self.keyword!r:.60} is not a keyword")
        if len(self.shape) > 64 or not all(type(size) is int and 0 <= size < 2**31 for size in self.shape):
            raise TypeError(f"{self.shape!r:.60} is not a shape")


def describe_inputs(example: Example) -> list[InputSpec] | None:
    """Shapes are enough to make an example again only if every argument is a tensor."""
    named = [*((None, value) for value in example.args), *example.kwargs.items()]
    if example.method != "forward" or not all(isinstance(value, torch.Tensor) for _, value in named):
        return None
    return [InputSpec(keyword, list(value.shape), value.is_floating_point()) for keyword, value in named]


def make_inputs(specs: list[InputSpec]) -> Example:
    if (entries := sum(math.prod(spec.shape) for spec in specs)) > MAX_INPUT_ENTRIES:
        raise RequestError(
            f"an example input of {entries:,} numbers is past the limit of {MAX_INPUT_ENTRIES:,}; "
            "give a smaller --input-shape"
        )
    generator = torch.Generator().manual_seed(0)
    # Zero and one are valid as token ids and as mask entries alike.
    tensors = [
        torch.randn(spec.shape, generator=generator)
        if spec.is_float
        else torch.randint(2, spec.shape, generator=generator)
        for spec in specs
    ]
    named = list(zip(specs, tensors, strict=True))
    return Example(
        tuple(t for s, t in named if s.keyword is None), {s.keyword: t for s, t in named if s.keyword}
    )


@dataclass(frozen=True)
class History:
    architecture: Architecture | None = None
    # The architecture is known to rebuild this model, and not merely suggested by its class.
    confirmed: bool = False
    plans: tuple[Plan, ...] = ()
    # The inputs of the model before its first step.
    inputs: list[InputSpec] | None = None
    report: dict[str, Any] | None = None
    # Every way of calling the model that a growth was given, as `describe_examples` writes them.
    examples: list[Any] = field(default_factory=list)
    # The entries that the last growth added.
    new: Slabs = field(default_factory=dict)
    # How many of the plans belong to the last growth.
    last_count: int = 1

    @property
    def last_growth(self) -> tuple[Plan, ...]:
        return self.plans[-self.last_count :]

    def new_slabs(self, model: nn.Module) -> Slabs:
        """The entries that the last growth added. Files of version 1 have only its plan."""
        return self.new or (slabs_of(self.plans[-1].change, model, {}) if self.plans else {})

    def to_dict(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture and asdict(self.architecture),
            "steps": [plan.encode() for plan in self.plans],
            "inputs": self.inputs and [asdict(spec) for spec in self.inputs],
            "examples": self.examples,
            "new": self.new,
            "last_count": self.last_count,
        }

    @staticmethod
    def from_dict(data: dict[str, Any]) -> History:
        return History(
            Architecture(**data["architecture"]) if data["architecture"] else None,
            data.get("confirmed", True),
            tuple(decode_plan(plan) for plan in data["steps"]),
            [InputSpec(**spec) for spec in data["inputs"] or ()] or None,
            data.get("report"),
            list(data.get("examples", ())),
            dict(data.get("new", ())),
            max(1, int(data.get("last_count", 1))),
        )

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = json.dumps(
            {**self.to_dict(), "confirmed": self.confirmed, "report": self.report}
        )


def history_of(model: nn.Module) -> History | None:
    text = vars(model).get(_ATTRIBUTE)
    return None if text is None else History.from_dict(json.loads(text))
