"""Growth that gives each of some layers a child, and calls it from a forward hook."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import field_validator
from torch import nn

from growkit.apply.layers import HOOKS
from growkit.apply.tensors import seeded
from growkit.errors import some
from growkit.plan.change import Change
from growkit.plan.layers import choose_layers
from growkit.settings.rebuild import configs_in
from growkit.steps._plan import Count, Plan
from growkit.steps._step import Only, Seed, Skip, Step, Strict
from growkit.steps._trial import Proof, Trial


class LayersPlan(Plan):
    layers: tuple[str, ...]
    exact: bool
    seed: Count = 0
    # What the child is, and whether it runs "beside" its layer or "after" it.
    child: ClassVar[str]
    place: ClassVar[str]

    @field_validator("layers")
    @classmethod
    def _check_distinct(cls, layers: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(layers)) < len(layers):
            raise ValueError("a layer is named twice")
        return layers

    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module:
        """Build the child of one layer."""
        raise NotImplementedError

    def record(self) -> Change:
        return Change(hooked=self.layers, seed=self.seed)

    @torch.no_grad()
    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        for path in self.layers:
            layer = model.get_submodule(path)
            names = itertools.chain([self.kind], (f"{self.kind}{number}" for number in itertools.count(2)))
            name = next(name for name in names if not hasattr(layer, name))
            with torch.random.fork_rng(devices=[]):
                child = self.make(path, layer, seeded(self.seed, path, name))
            layer.add_module(name, child.train(layer.training).requires_grad_())
            layer.register_forward_hook(partial(HOOKS[self.place], name), with_kwargs=True)

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(layers=tuple(layer for layer in self.layers if layer not in names))

    def describe(self, layers: Sequence[str]) -> str:
        return f"Added {self.child} {self.place} {len(layers)} layers: {some(list(layers))}"


class AddLayers(Step):
    init: Literal["preserve", "random"] = "preserve"
    seed: Seed = 0
    only: Only = ()
    skip: Skip = ()
    strict: Strict = False
    stored_as: ClassVar[type[LayersPlan]]

    @property
    def is_exact(self) -> bool:
        return self.init == "preserve"

    def plan(self, trial: Trial) -> LayersPlan:
        is_after = self.stored_as.place == "after"
        layers = choose_layers(trial.model, trial.trace, self.only, self.skip, hidden_only=is_after)
        return self.stored_as(layers=layers, exact=self.is_exact, seed=self.seed)

    def prove(self, trial: Trial) -> Proof:
        plan = self.plan(trial)
        for config in configs_in(trial.trace.modules):
            if any(map(config.covers, plan.layers)):
                trial.notes.append(config.stale_note("the added layers"))
        return trial.prove(plan)
