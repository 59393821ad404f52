"""What a model remembers of its growth, so that it can be saved and rebuilt.

It is kept on the model as one JSON string: copying or pickling the model then needs no growkit.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from growkit.pipeline.examples import describe_call, describe_tensor
from growkit.pipeline.new_entries import Slabs, slabs_of
from growkit.pipeline.record import Record, Shapes, shapes_of, write_record
from growkit.steps import Plan, decode_plan

_ATTRIBUTE = "_growkit_history"


@dataclass(frozen=True)
class Architecture:
    """A model that a library can build by name, at its size before any growth."""

    library: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    # It was worked out from the weights' keys and shapes.
    inferred: bool = False
    # Other networks that fit the weights too, while not all of them compute the same.
    alternatives: list[str] = field(default_factory=list)
    # Heads that may have layers without weights, of which the keys show nothing.
    unknown: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        texts = (self.library, self.name, *self.alternatives, *self.unknown)
        if not all(isinstance(text, str) for text in texts) or not isinstance(self.options, dict):
            raise TypeError("an architecture is made of names and a dictionary of options")

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"


@dataclass(frozen=True)
class History:
    architecture: Architecture | None = None
    # The architecture is known to rebuild this model, and not merely suggested by its class.
    confirmed: bool = False
    plans: tuple[Plan, ...] = ()
    report: dict[str, Any] | None = None
    # Every way of calling the model that a growth was given, the latest first, at today's size.
    examples: list[Any] = field(default_factory=list)
    # The entries that the last growth added.
    new: Slabs = field(default_factory=dict)
    # How many of the plans belong to the last growth.
    last_count: int = 1
    # The shapes of all parameters after the last growth. `attach` fills them in.
    shapes: Shapes = field(default_factory=dict)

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
            "examples": self.examples,
            "new": self.new,
            "last_count": self.last_count,
            "shapes": self.shapes,
        }

    @staticmethod
    def from_dict(data: dict[str, Any]) -> History:
        plans = tuple(decode_plan(plan) for plan in data["steps"])
        data = _from_version_2(data, plans) if "inputs" in data else data
        return History(
            Architecture(**data["architecture"]) if data["architecture"] else None,
            data.get("confirmed", True),
            plans,
            data.get("report"),
            list(data.get("examples", ())),
            dict(data.get("new", ())),
            max(1, int(data.get("last_count", 1))),
            {
                str(name): [int(size) for size in shape]
                for name, shape in dict(data.get("shapes", ())).items()
            },
        )

    def attach(self, model: nn.Module) -> None:
        shapes = self.shapes or (shapes_of(model) if self.new else {})
        if self.new:
            write_record(model, Record(self.new, shapes))
        vars(model)[_ATTRIBUTE] = json.dumps(
            {**self.to_dict(), "shapes": shapes, "confirmed": self.confirmed, "report": self.report}
        )


def _from_version_2(data: dict[str, Any], plans: tuple[Plan, ...]) -> dict[str, Any]:
    """Migrate a history of version 1 or 2. Its `inputs` are the shapes of one example before any growth."""
    # Those releases opened a file as the first network that fits, and users have trained it as that one.
    data = data | {"architecture": data["architecture"] and {**data["architecture"], "alternatives": []}}
    if data.get("examples") or not data["inputs"]:
        return data
    tensors = [describe_tensor(spec["shape"], spec["is_float"]) for spec in data["inputs"]]
    for place, growth in (item for plan in plans for item in plan.change.inputs.items()):
        tensors[place]["shape"] = list(growth.new_shape(tuple(tensors[place]["shape"])))
    named = list(zip((spec["keyword"] for spec in data["inputs"]), tensors, strict=True))
    call = describe_call([t for key, t in named if not key], {key: t for key, t in named if key})
    return data | {"examples": [call]}


def history_of(model: nn.Module) -> History | None:
    text = vars(model).get(_ATTRIBUTE)
    return None if text is None else History.from_dict(json.loads(text))
