"""Give a tied parameter a copy of its own, as a target may have."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from growkit.errors import (
    some,
)
from growkit.integrations import targets
from growkit.plan.change import Change
from growkit.settings.target import Target
from growkit.steps._plan import Plan
from growkit.steps._step import Step
from growkit.steps._trial import Proof, Trial
from growkit.torch_private import parameters_of
from growkit.trace.lazy import LazyTensor
from growkit.trace.tensors import first_names, like, named_tensors


class UntiePlan(Plan):
    kind = "untie"

    # Each name that gets a parameter of its own, with the name of the one that it shared.
    parameters: dict[str, str]

    def record(self) -> Change:
        return Change(added=dict(self.parameters))

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, shared in self.parameters.items():
            path, _, own = name.rpartition(".")
            old: Any = named_tensors(model)[shared]
            copy = (
                LazyTensor.of(old.shape, old.dtype, old.device, lambda old=old: old.make().clone())  # type: ignore[misc]
                if isinstance(old, LazyTensor)
                else old.detach().clone()
            )
            parameters_of(model.get_submodule(path))[own] = like(old, copy)
        targets.note_untied(model)

    def revert_config(self, holder: Any) -> None:
        holder.config.tie_word_embeddings = True

    def describe(self, layers: Sequence[str]) -> str:
        return f"Gave a copy of its own to {some(list(layers))}, as in the target"


class Untie(Step):
    plan: UntiePlan

    def prove(self, trial: Trial) -> Proof:
        return trial.prove(self.plan)


def untying(model: nn.Module, target: Target) -> UntiePlan | None:
    """The plan that parts parameters which the model shares and the target does not, if there are any."""
    own, apart = first_names(model), dict(target.module.named_parameters())
    shared = {name: own[name] for name in apart if own.get(name, name) != name}
    return UntiePlan(parameters=shared) if shared else None
