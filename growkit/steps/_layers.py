"""Growth that gives each of some layers a child, and calls it from a forward hook."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import nn

from growkit.apply.layers import HOOKS
from growkit.apply.tensors import seeded
from growkit.couple.twin import builders_in
from growkit.errors import RequestError, some
from growkit.plan.layers import choose_layers
from growkit.plan.request import Request
from growkit.plan.settings import stale_note
from growkit.steps._step import Step, count
from growkit.steps._trial import Growth, Trial
from growkit.trace.attributes import join


@dataclass(frozen=True)
class AddLayers(Step):
    layers: tuple[str, ...]
    exact: bool
    # What the child is, and whether it runs "beside" its layer or "after" it.
    child: ClassVar[str]
    place: ClassVar[str]

    @abstractmethod
    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module: ...

    @classmethod
    def check(cls, request: Request) -> None:
        if request.has_amount or request.init not in ("preserve", "random"):
            raise RequestError(
                f"{cls.kind} growth adds whole layers: it takes no amount, and its init is preserve or random"
            )

    @classmethod
    def propose(cls, trial: Trial) -> Growth:
        step = cls._planned(trial)
        for builder in builders_in(trial.trace.modules):
            if any(f"{layer}.".startswith(join(builder.path, "")) for layer in step.layers):
                trial.notes.append(stale_note(builder, "the added layers"))
        return trial.prove(step)

    @classmethod
    def _planned(cls, trial: Trial) -> Self:
        layers = choose_layers(trial.model, trial.trace, trial.request, hidden_only=cls.place == "after")
        return cls(layers, trial.request.is_exact, seed=trial.request.seed)

    def _names(self) -> Iterator[str]:
        return itertools.chain([self.kind], (f"{self.kind}{number}" for number in itertools.count(2)))

    @torch.no_grad()
    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        for path in self.layers:
            layer = model.get_submodule(path)
            name = next(name for name in self._names() if not hasattr(layer, name))
            with torch.random.fork_rng(devices=[]):
                child = self.make(path, layer, seeded(self.seed, path, name))
            layer.add_module(name, child.train(layer.training).requires_grad_())
            layer.register_forward_hook(partial(HOOKS[self.place], name), with_kwargs=True)

    def added(self, model: nn.Module) -> list[str]:
        taken = (
            itertools.takewhile(partial(hasattr, model.get_submodule(p)), self._names()) for p in self.layers
        )
        return [f"{path}.{list(names)[-1]}" for path, names in zip(self.layers, taken, strict=True)]

    def extended(self) -> list[str]:
        return list(self.layers)

    def hooked(self) -> list[str]:
        return list(self.layers)

    def without(self, names: Collection[str]) -> Self:
        return replace(self, layers=tuple(layer for layer in self.layers if layer not in names))

    def describe(self) -> str:
        return f"Added {self.child} {self.place} {len(self.layers)} layers: {some(self.extended())}"

    def encode(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "exact": self.exact, "seed": self.seed}

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Self:
        if len(set(layers := tuple(map(str, data["layers"])))) < len(layers):
            raise ValueError("a layer is named twice")
        return cls(layers, bool(data["exact"]), seed=count(data["seed"]))
