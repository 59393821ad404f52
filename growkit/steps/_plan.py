"""What a step comes to on one model: data without weight values, which is stored and can be replayed."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn

from growkit.apply.modules import resize
from growkit.plan.change import Change
from growkit.trace import attributes
from growkit.trace.example import Example
from growkit.verify.reference import Reference

PLANS: dict[str, type["Plan"]] = {}

Count = Annotated[int, Field(ge=0, strict=True)]
# By path, the old value and the new one.
Attributes = dict[str, tuple[Any, Any]]


class Plan(BaseModel):
    """The base class of plans. The fields are the stored form, and their types check what a file has.

    A subclass sets `kind`, and implements `record`. If it does more than resize, it extends `install`.
    """

    model_config = ConfigDict(frozen=True)

    kind: ClassVar[str]

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if "kind" in vars(cls):
            PLANS[cls.kind] = cls

    def record(self) -> Change:
        """Say what `install` changes."""
        raise NotImplementedError

    @cached_property
    def change(self) -> Change:
        return self.record()

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        """Change the unwrapped `model` itself. `tensors` are the resized ones.

        It may replace modules and assign `__class__`, but never writes into a parameter that is there.
        """
        resize(model, self.change, tensors)

    def check_after(self, earlier: Sequence["Plan"]) -> None:
        """Refuse if the plan would undo one that the model has been through."""

    def comparable(self, reference: Reference, model: nn.Module) -> Reference:
        """Return the part of the original `model`'s behaviour that the plan promises to keep."""
        return reference

    def describe(self, layers: Sequence[str]) -> str:
        """Return the report's line. `layers` are `change.layers`, under their final names."""
        return ""

    def without(self, names: Collection[str]) -> Self:
        """Return the plan for a model in which these tensors, attributes and hooked layers were replaced."""
        return self

    def replanned(self, model: nn.Module, example: Example) -> Self:
        """Return the plan for another class with the same weights."""
        return self

    def class_before(self, name: str) -> str:
        """Return the name of the model's class before the plan, given that after it."""
        return name

    def revert_config(self, holder: nn.Module) -> None:
        """Take the plan's edits out of `holder.config`."""
        for path, (old, _) in self.change.attributes.items():
            if path.startswith("config."):
                attributes.write(holder, path, old)

    def replaced(self, **fields: Any) -> Self:
        """Return a copy with other values. `model_copy` would keep the old `change`."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | fields)

    def encode(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.model_dump(exclude_defaults=True)}


def decode_plan(data: dict[str, Any]) -> Plan:
    """Read what `Plan.encode` wrote. Raises ValueError, LookupError or TypeError if it is malformed."""
    if data["kind"] not in PLANS:
        raise ValueError(f"unknown kind of step {data['kind']!r}")
    try:
        return PLANS[data["kind"]].model_validate(data)
    except ValidationError as error:
        found = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, (data['kind'], *found['loc'])))}: {found['msg']}") from error
