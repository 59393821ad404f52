"""The plan that makes a transformers model a stock mixture class, and the search for a class that fits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, Self

import torch
from pydantic import Field
from torch import nn

from growkit.apply.derived import derive, set_parameter
from growkit.apply.tensors import seeded
from growkit.apply.upcycling import Upcycling
from growkit.errors import Attempt
from growkit.integrations import transformers_mixtures as stock
from growkit.plan.change import Change
from growkit.plan.derived import Derived, Piece
from growkit.plan.feed_forward import Branch, Size
from growkit.plan.mixtures import Mixture
from growkit.steps._trial import Trial
from growkit.steps._upcycling import UpcyclingPlan
from growkit.trace.attributes import join
from growkit.trace.tensors import first_names, named_tensors, swap_tensors
from growkit.verify.stock_class import survives


class StockClassPlan(UpcyclingPlan):
    kind = "mixture-class"

    dense_class: str
    dense_config: dict[str, Any]
    mixture_class: str
    # The shapes of the dense tensors that are named below.
    shapes: dict[str, tuple[Size, ...]] = Field(default_factory=dict)
    # Those that are cut into several, or that a tied one gets a copy of, with the rows of each.
    splits: dict[str, dict[str, Size]] = Field(default_factory=dict)
    # Constants of the dense class's code, which go into its weights.
    offsets: dict[str, float] = Field(default_factory=dict)
    factors: dict[str, float] = Field(default_factory=dict)
    # Weights of the mixture class that the dense one has nothing for.
    extras: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Any, name: str, branches: Sequence[Branch], upcycling: Upcycling) -> Self | None:
        """Plan the move to the class of that name. None if its weights are not the dense model's."""
        plan = cls(
            branches=tuple(branches),
            upcycling=upcycling,
            dense_class=type(model).__name__,
            dense_config=stock.settings_of(model.config),
            mixture_class=name,
        )
        own = {key: parameter.shape for key, parameter in model.named_parameters()}
        wanted = {key: parameter.shape for key, parameter in plan._skeleton(model).named_parameters()}
        splits = {key: parts for key in own if (parts := stock.attention_parts(key, wanted))}
        splits |= {old: [key] for key, old in first_names(model).items() if key != old and key in wanted}
        offsets, factors = stock.gain_offsets(model), stock.embedding_scales(model)
        blocks = tuple(f"{block}." for block in plan._blocks())
        plan = plan.replaced(
            shapes={key: own[key] for key in (*splits, *offsets, *factors)},
            splits={key: {part: wanted[part][0] for part in parts} for key, parts in splits.items()},
            offsets=offsets,
            factors=factors,
            extras=tuple(key for key in wanted if key.startswith(blocks) and "shared_expert" in key),
        )
        used = {source for derived in plan.change.derived.values() for source in derived.sources}
        shapes: dict[str, Any] = {key: shape for key, shape in own.items() if key not in used}
        shapes |= {key: derived.shape for key, derived in plan.change.derived.items()}
        return plan if shapes | {key: wanted.get(key) for key in plan.change.added} == wanted else None

    def _blocks(self) -> list[str]:
        """The paths of the branches' modules in the mixture class."""
        name = stock.family_of(self.mixture_class).block
        return [
            join(branch.last.path.rpartition(".")[0].rpartition(".")[0], name) for branch in self.branches
        ]

    def _router(self, block: str) -> str:
        return f"{block}.{stock.family_of(self.mixture_class).router}.weight"

    def _skeleton(self, model: Any) -> Any:
        each, numbers = self.upcycling, [int(re.findall(r"\d+", block)[-1]) for block in self._blocks()]
        width = self.branches[0].width // each.slices
        config = stock.mixture_config(model, self.mixture_class, numbers, each.experts, each.top_k, width)
        return stock.skeleton(self.mixture_class, config)

    def record(self) -> Change:
        derived = {}
        for branch, block in zip(self.branches, self._blocks(), strict=True):
            derived[f"{block}.{stock.FIRST}"] = self.upcycling.first_weights(branch, *branch.first)
            derived[f"{block}.{stock.LAST}"] = self.upcycling.last_weight(branch)
        for name, parts in self.splits.items():
            for (part, rows), stop in zip(parts.items(), accumulate(parts.values()), strict=True):
                piece = Piece(name, self.shapes[name], 0, stop - rows, stop)
                derived[part] = Derived(piece.shape, (piece,))
        for name in self.offsets | self.factors:
            piece = Piece(
                name, self.shapes[name], offset=self.offsets.get(name, 0), factor=self.factors.get(name, 1)
            )
            derived[name] = Derived(piece.shape, (piece,))
        return Change(
            derived=derived, added=dict.fromkeys([*map(self._router, self._blocks()), *self.extras])
        )

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        if type(model).__name__ != self.dense_class:
            raise ValueError(f"a {self.dense_class} was grown, and this is a {type(model).__name__}")
        old, each = named_tensors(model), self.upcycling
        stock.take_class(model, self._skeleton(model), self._blocks())
        for name, derived in self.change.derived.items():
            sources = {source: old[source] for source in derived.sources}
            if name in sources:
                swap_tensors(model, {name: derive(derived, sources)})
            else:
                is_trained = bool(derived.new) or all(source.requires_grad for source in sources.values())
                set_parameter(model, name, derive(derived, sources), is_trained)
        for branch, block in zip(self.branches, self._blocks(), strict=True):
            like = old[f"{branch.last.path}.weight"]
            set_parameter(model, self._router(block), each.router(branch, like, avoids_ties=each.slices > 1))
            for name in (name for name in self.extras if name.startswith(f"{block}.")):
                noise = torch.randn(model.get_parameter(name).shape, generator=seeded(each.seed, name))
                spread = 0 if name.endswith(stock.SHARED_OUTPUT) else 0.02
                set_parameter(model, name, (noise * spread).to(like.device, like.dtype))

    def mixtures(self, grown: nn.Module) -> list[Mixture]:
        return [
            Mixture(
                path=block,
                count=self.upcycling.experts,
                top_k=self.upcycling.top_k,
                tensors={
                    n: self.change.derived[n].shape
                    for n in (f"{block}.{stock.FIRST}", f"{block}.{stock.LAST}")
                },
                router=self._router(block),
                output=f"{block}.{stock.LAST}",
                output_shape=self.change.derived[f"{block}.{stock.LAST}"].shape,
            )
            for block in self._blocks()
        ]

    def class_before(self, name: str) -> str:
        return self.dense_class

    def revert_config(self, holder: nn.Module) -> None:
        holder.config = stock.config_from(self.dense_class, self.dense_config)

    def describe(self, layers: Sequence[str]) -> str:
        return f"{self._summary()}, as a {self.mixture_class}"

    def notes(self, model: Any) -> list[str]:
        notes, each = stock.serving_notes(model.config), self.upcycling
        if each.slices > 1 and 2 * each.top_k < each.experts:
            notes.append(
                "so that rounding can't mix slices up, the later copies start with no tokens; "
                "the balancing loss brings them in"
            )
        return notes


def stock_plans(trial: Trial, branches: Sequence[Branch], each: Upcycling) -> Iterator[StockClassPlan]:
    """Yield a plan for each class that computes the same in a miniature. If none is taken, note why."""
    model, miniature = trial.model, cache(partial(stock.miniature, trial.model))
    names = list(filter(None, (stock.mixture_class(model, family) for family in stock.FAMILIES)))
    obstacle = _obstacle(trial, branches, each) if names else None
    for name in () if obstacle else names:
        fitting = None
        with Attempt(f"the model as a {name}"):
            plan = StockClassPlan.of(model, name, branches, each)
            if plan and survives(miniature(), partial(_convert, like=plan)):
                fitting = plan
        if fitting:
            yield fitting
    reason = obstacle or "no stock mixture class computes the same"
    trial.notes.append(f"the experts are growkit's layers, since {reason}")


def _obstacle(trial: Trial, branches: Sequence[Branch], each: Upcycling) -> str | None:
    """Say what rules out every stock class, if anything does."""
    width, last = branches[0].width // each.slices, trial.stored[f"{branches[0].last.path}.weight"]
    parents = [trial.model.get_submodule(branch.last.path.rpartition(".")[0]) for branch in branches]
    if each.top_k == 1:
        return "with top-1, a stock class's router would get no gradient"
    if odd := [size for size in (width, branches[0].last.outputs) if size * last.itemsize % 16]:
        return (
            f"a stock class's kernel needs widths that are multiples of {16 // last.itemsize}, not {odd[0]}"
        )
    if any(map(stock.has_hooks, parents)) or not stock.is_as_built(trial.model):
        return "the model has other layers or hooks than its config builds"
    return None


def _convert(miniature: Any, like: StockClassPlan) -> None:
    branches = [Branch.at(miniature, branch.paths) for branch in like.branches]
    plan = StockClassPlan.of(miniature, like.mixture_class, branches, Upcycling(experts=2, top_k=2))
    if plan is None:
        raise ValueError("the miniature's weights don't fit")
    plan.install(miniature, {})
