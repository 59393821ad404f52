"""Growth into the shape of another model: more blocks for each list, and a width for each group."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from growkit.apply.calibrate import calibrators
from growkit.couple.coupler import whole_module_types
from growkit.couple.values import Coupling, Leaf
from growkit.errors import (
    Attempt,
    NothingToGrowError,
    RequestError,
    UnreachableError,
    VerificationError,
    some,
)
from growkit.integrations import targets
from growkit.integrations.libraries import is_from
from growkit.options import Flag
from growkit.plan.change import Change
from growkit.plan.constant_factors import compensating_gains
from growkit.plan.reachability import check_layers, longer_lists, planner_for
from growkit.plan.rescale import Gain
from growkit.plan.resizing import Resizing
from growkit.plan.widening import Widening
from growkit.reporting.report import GroupChange
from growkit.settings.target import Target, differences, target_for
from growkit.steps._plan import Attributes, Plan
from growkit.steps._step import Seed, Step
from growkit.steps._trial import Proof, Trial
from growkit.steps._untie import Untie, untying
from growkit.steps.deepen import Deepen
from growkit.steps.widen import WidenPlan
from growkit.trace import attributes
from growkit.trace.example import Example, Examples
from growkit.trace.explore import trace_model
from growkit.trace.restore import restoring
from growkit.trace.tensors import first_names, named_tensors, swap_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import run


class Like(Step):
    """Grow the model until it has the target's tensors, name for name and shape for shape.

    Args:
        target: A module (the meta device will do), a transformers config, a config.json, a folder or a hub id
            that has one, or a name such as "torchvision:resnet34". Only its shape is read.
        init: "preserve" and "split" keep the function, or refuse. "random" also reaches targets that
            can't be reached exactly: it draws all new weights, and cuts a size that falls.
    """

    kind = "like"
    amounts = ("target",)
    order = 10

    target: Annotated[
        Any,
        Flag("TARGET", name="like"),
        Field(description="A model whose shape to take: a config.json, a folder, a hub id, or timm:NAME."),
    ]
    init: Literal["preserve", "split", "random"] = "preserve"
    seed: Seed = 0

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        is_config = is_from(self.target, "transformers") or isinstance(self.target, Mapping)
        if not (is_config or isinstance(self.target, nn.Module | str | os.PathLike)):
            raise RequestError(
                f"the target must be a module, a config, a path or a name; got {self.target!r:.60}"
            )
        return self

    @property
    def is_exact(self) -> bool:
        return self.init != "random"

    def _widening(self, protect: tuple[str, ...] = ()) -> Widening:
        # Whoever has the target as a module may load the result into it, and that keeps its own eps.
        return Widening(
            init=self.init, seed=self.seed, protect=protect, keeps_eps=isinstance(self.target, nn.Module)
        )

    def check(self, model: nn.Module, examples: Examples) -> None:
        target = target_for(model, self.target)
        check_layers(model, target)
        if _shapes_differ(model, target):
            with restoring(model):
                if plan := untying(model, target):
                    plan.install(model, {})
                planner_for(
                    model, trace_model(model, examples, whole_module_types()), target, self._widening()
                )

    def parts(self, model: nn.Module, earlier: Sequence[Change]) -> Iterator[Step]:
        check_layers(model, target := target_for(model, self.target))
        while lists := longer_lists(model, target):
            yield _deepening(lists, target)
        # The configs now agree on the depth, and on whatever they say of each block.
        target = target_for(model, self.target) if target.fields else target
        if plan := untying(model, target):
            yield Untie(plan=plan)
        if _shapes_differ(model, target) or target.fields:
            yield _Reshape(like=self, target=target, init=self.init)

    def review(self, model: nn.Module, examples: Examples) -> list[str]:
        """Check that the target's own code computes the same with the grown weights."""
        target = target_for(model, self.target)
        if misfits := _shapes_differ(model, target):
            raise VerificationError(f"the grown model does not have the target's {some(misfits)}")
        rebuilt = target.module if target.fields is None else targets.built_with(model, {})
        if (found := _difference_in(rebuilt, model, examples)) > TOLERANCES[torch.float32] and self.is_exact:
            raise VerificationError(
                f"the target's own code computes something else with the grown weights (by {found:.1e} of "
                f"the output's scale): {some(differences(model, rebuilt), 3) or 'its constants differ'}; "
                "build the target with the source's settings"
            )
        own = targets.fields_of(model.config) if target.fields is not None else {}
        kept = [
            f"{name} is {own[name]!r:.60}, not {value!r:.60}"
            for name, value in (target.passed_over or {}).items()
        ]
        if target.fields is None and type(model) is type(rebuilt):
            kept = differences(model, rebuilt)
        return (
            [f"so that the function stays, these differ from the target: {'; '.join(kept)}"] if kept else []
        )


def _shapes_differ(model: nn.Module, target: Target) -> list[str]:
    """The stored tensors of the target that the model has in another shape."""
    own, theirs = model.state_dict(), target.module.state_dict()
    return [
        name
        for name, t in theirs.items()
        if torch.is_tensor(t) and name in own and own[name].shape != t.shape
    ]


class _Deepen(Deepen):
    def prove(self, trial: Trial) -> Proof:
        lists = some([pattern[:-2] or "the model" for pattern in self.only])
        try:
            return super().prove(trial)
        except (RequestError, NothingToGrowError, VerificationError) as error:
            is_missing = str(error).startswith(("no layer matches", "the model has no block list"))
            why = (
                "a new block is a copy of one that keeps its input's shape, and there is none"
                if is_missing
                else error
            )
            raise UnreachableError(f"the target has {self.blocks} more block(s) in {lists}: {why}") from error


def _deepening(lists: Mapping[str, int], target: Target) -> Deepen:
    """The step for the first of the lists that are too short, and for those that lack as many blocks."""
    count = next(iter(lists.values()))
    chosen = [path for path, missing in lists.items() if missing == count]
    kinds = [_plain_attributes(block) for block in target.module.get_submodule(chosen[0]).children()]
    # Old blocks may move only if the target's are all of one kind. A number that differs in each is no kind.
    values = defaultdict(list)
    for name, value in (item for kind in kinds for item in kind.items()):
        values[name].append(value)
    is_uniform = all(len(each) == len(kinds) and len(set(each)) in (1, len(each)) for each in values.values())
    where = "even" if len(chosen) == 1 and is_uniform else "stages"
    return _Deepen.model_validate(
        {"blocks": count, "where": where, "only": [f"{path}.*".lstrip(".") for path in chosen]}
    )


def _plain_attributes(block: nn.Module) -> dict[str, str]:
    return {
        f"{path}.{name}": repr(value)
        for path, module in attributes.walk(block)
        for name, value in (*vars(module).items(), ("class", type(module).__name__))
        if isinstance(value, int | str | tuple | list | None)
    }


def _difference_in(target: nn.Module, grown: nn.Module, examples: Examples) -> float:
    """Run the target with the grown model's stored tensors, and compare. Zero if it is only a shape."""
    tensors, first, stored = named_tensors(grown), first_names(grown), grown.state_dict().keys()
    with restoring(target), restoring(grown), Attempt("running the target"):
        swap_tensors(
            target,
            {
                name: tensors[first[name]] if name in stored or own.is_meta else own.to(tensors[first[name]])
                for name, own in named_tensors(target).items()
                if name in first
            },
        )
        promote(target, examples)
        return max(difference(run(grown, each), run(target, each)) for each in promote(grown, examples))
    return 0.0


class _Reshape(Step):
    """Widen a model that has the target's blocks to the target's tensors."""

    like: Like
    target: Any
    init: str

    @property
    def is_exact(self) -> bool:
        return self.like.is_exact

    def prove(self, trial: Trial) -> Proof:
        planner = planner_for(trial.model, trial.trace, self.target, self.like._widening(trial.protect))  # noqa: SLF001
        plan, coupling = LikePlan.of(planner.plan(), planner.request), planner.coupling
        if self.is_exact and (gains := _compensation(trial, plan, coupling)):
            plan = LikePlan.of(planner.plan(gains), planner.request)
        tensors = trial.grow(plan)
        found = trial.difference(
            plan, tensors, calibrators(coupling, plan.change, tensors) if self.is_exact else {}
        )
        if not trial.passes(plan, found):
            with trial.installed(plan, tensors) as grown:
                other = some(differences(grown, planner.target.module), 3)
            raise VerificationError(
                f"the target can't be reached exactly: {trial.failure}{f' ({other})' if other else ''}"
                + '; init="random" takes the inexact way' * self.is_exact
            )
        rows = [GroupChange(name, old, new, new - old, 1, None, None) for name, old, new in planner.widths()]
        proof = trial.proof(plan, tensors, found, rows)
        proof.report.unchanged = {}
        return proof


def _compensation(trial: Trial, plan: Plan, coupling: Coupling) -> dict[Leaf, Gain] | None:
    """Trace the grown model, and find the factors on weights that undo the change in its constants."""
    old, new = (trial.trace, named_tensors(trial.model)), None
    with trial.installed(plan, trial.grow(plan)) as grown, Attempt("tracing the grown model"):
        new = trace_model(grown, trial.examples, whole_module_types()), named_tensors(grown)
    return new and compensating_gains(coupling, old, new, trial.protect)


class LikePlan(WidenPlan):
    kind = "like"

    # Edits of anything but a plain size or an eps: scales, lists of sizes, the rotary base.
    settings: Attributes = Field(default_factory=dict)

    @classmethod
    def of(cls, resizing: Resizing, request: Widening) -> Self:
        sizes = {
            path: (old, new)
            for path, (old, new) in resizing.attributes.items()
            if type(old) is type(new) is int or attributes.is_eps(path.rpartition(".")[2])
        }
        settings = {path: edit for path, edit in resizing.attributes.items() if path not in sizes}
        return super().of(replace(resizing, attributes=sizes), request).replaced(settings=settings)

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        for path, (old, new) in self.settings.items():
            own = attributes.read(model, path)
            if (list(own) if isinstance(own, tuple) else own) != (
                list(old) if isinstance(old, tuple) else old
            ):
                raise ValueError(f"{path} is {own!r:.40}, and was {old!r:.40} in the model that grew")
            if isinstance(own, str) or isinstance(new, str):
                raise ValueError(f"{path} is not a number")
            attributes.write(model, path, new)
        super().install(model, tensors)

    def revert_config(self, holder: nn.Module) -> None:
        super().revert_config(holder)
        for path, (old, _) in self.settings.items():
            if path.startswith("config."):
                attributes.write(holder, path, old)

    def replanned(self, model: nn.Module, example: Example) -> Self:
        return self
