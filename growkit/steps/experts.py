"""Experts: feed-forward branches become mixtures of experts, and mixtures get more."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from growkit.apply.upcycling import Upcycling
from growkit.errors import NothingToGrowError, RequestError, VerificationError, some
from growkit.integrations.transformers import fits_config, has_config
from growkit.limits import MAX_EXPERTS, check_memory
from growkit.options import Flag, Whole, explain
from growkit.plan.feed_forward import Branch, find_branches
from growkit.plan.mixtures import Mixture, find_mixtures
from growkit.plan.patterns import matching
from growkit.reporting.experts import counting_choices
from growkit.steps._mixture_class import stock_plans
from growkit.steps._more_experts import MoreExpertsPlan
from growkit.steps._step import Only, Seed, Skip, Step, Strict
from growkit.steps._trial import Proof, Trial
from growkit.steps._upcycling import OwnLayersPlan, UpcyclingPlan
from growkit.trace.tensors import make_lazy
from growkit.verify.precision import tolerance

_Plan = UpcyclingPlan | MoreExpertsPlan


class _Measured(NamedTuple):
    plan: _Plan
    difference: float
    # By mixture, the share of the example's tokens for each expert.
    shares: dict[str, list[float]]


class Experts(Step):
    """Turn the model's feed-forward branches into mixtures of experts, or add experts to its mixtures.

    A transformers model becomes the stock mixture class that computes the same, if there is one.

    Args:
        experts: How many each mixture has in the end.
        top_k: How many of them each token goes to. By default 2, or `slices`. For a mixture, what is exact.
        slices: Each expert gets this fraction of a branch's hidden units. With `top_k` the same, a token
            costs what it did.
        init: "preserve", or "redraw" for new experts with half of their hidden units drawn anew, not exact.
        seed: Seeds the routers, and what is drawn anew.
        only: Glob patterns of the blocks or layers whose branches get experts.
        skip: Glob patterns of those whose branches don't.
        native: False for growkit's own layers even where a stock class fits.
        strict: Raise if a branch fails verification, instead of leaving it dense.
    """

    kind = "experts"
    amounts = ("experts",)
    heading = "To add experts"
    # After widening, which is cheaper on the dense model.
    order = 60

    experts: Annotated[
        Whole,
        Flag("N"),
        Field(ge=2, le=MAX_EXPERTS, description="Make each MLP a mixture of this many experts."),
    ]
    top_k: Annotated[
        Annotated[Whole, Field(ge=1)] | None,
        Flag("K"),
        Field(description="Experts for each token (2, or as many as --slices)."),
    ] = None
    slices: Annotated[Whole, Flag("S"), Field(ge=1, description="Make each expert 1/S of the MLP.")] = 1
    init: Annotated[
        Literal["preserve", "redraw"],
        Field(description="redraw draws half of each new expert anew, and is not exact."),
    ] = "preserve"
    seed: Seed = 0
    only: Only = ()
    skip: Skip = ()
    native: Annotated[bool, Field(description="With --no-native, experts are growkit's own layers.")] = True
    strict: Strict = False

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        self._upcycling()
        return self

    def _upcycling(self) -> Upcycling:
        top_k = self.top_k or (self.slices if self.slices > 1 else 2)
        try:
            return Upcycling(experts=self.experts, top_k=top_k, slices=self.slices, seed=self.seed)
        except ValidationError as error:
            raise RequestError(explain(error, Upcycling)) from None

    @property
    def is_exact(self) -> bool:
        return self.init == "preserve"

    def prove(self, trial: Trial) -> Proof:
        mixtures, names = find_mixtures(trial.trace), [path for path, _ in trial.trace.modules]
        wanted, unwanted = matching(self.only, names), matching(self.skip, names)
        chosen = [m for m in mixtures if (not self.only or m.path in wanted) and m.path not in unwanted]
        if has_config(trial.model):
            # The experts of a trial then exist only while they run.
            make_lazy(trial.model)
        plan, found, shares = self._extend(trial, chosen) if chosen else self._upcycle(trial, mixtures)
        with trial.installed(plan, {}) as grown:
            mixtures = [each for each in mixtures if each not in chosen] + plan.mixtures(grown)
        proof = trial.proof(plan, {}, found)
        proof.report.expert_shares = shares
        proof.used = {path: each.top_k / each.count for each in mixtures for path in each.expert_paths}
        return proof

    def _branches(self, trial: Trial, mixtures: Sequence[Mixture]) -> tuple[Branch, ...]:
        inside = tuple(f"{mixture.path}." for mixture in mixtures)
        found = find_branches(trial.trace, self.only, self.skip)
        if not (branches := tuple(branch for branch in found if not branch.last.path.startswith(inside))):
            raise NothingToGrowError(
                f"{'only= and skip= leave' if self.only or self.skip else 'the model has'} no feed-forward "
                "branch: linear layers with nothing between them but an activation. "
                "Layers with hooks, adapters or tied weights don't count; merge or remove those first"
            )
        for branch in branches if self.slices > 1 else ():
            if branch.width % self.slices or any(layer.outputs % branch.width for layer in branch.first):
                raise RequestError(
                    f"the {branch.width} hidden units of {branch.last.path} can't be cut into {self.slices} "
                    "equal slices; choose a number that divides them"
                )
        return branches

    def _upcycle(self, trial: Trial, mixtures: Sequence[Mixture]) -> _Measured:
        own = OwnLayersPlan(branches=self._branches(trial, mixtures), upcycling=self._upcycling())
        _check_memory(trial, own)
        # A redrawn start is the exact one with other values, so that is what gets verified.
        promised, trial.tolerance = trial.tolerance, tolerance(trial.trace)
        may_be_stock = self.native and has_config(trial.model)
        for plan in stock_plans(trial, own.branches, own.upcycling) if may_be_stock else ():
            if exact := _verified(trial, plan):
                trial.notes += plan.notes(trial.model)
                break
        else:
            exact = self._in_own_layers(trial, own)
        trial.tolerance = promised
        if self.is_exact:
            return exact
        return _measured(
            trial, exact.plan.replaced(upcycling=own.upcycling.model_copy(update={"is_redrawn": True}))
        )

    def _in_own_layers(self, trial: Trial, plan: OwnLayersPlan) -> _Measured:
        """Branches whose mixtures are not exact stay dense."""
        if exact := _verified(trial, plan):
            return exact
        failure, tried = trial.failure, () if self.strict else plan.branches
        kept = tuple(branch for branch in tried if _verified(trial, plan.replaced(branches=(branch,))))
        if not kept or not (exact := _verified(trial, plan.replaced(branches=kept))):
            advice = "try without slices" if self.slices > 1 else "leave branches out with skip="
            raise VerificationError(f"experts are not exact for this model: {failure}; {advice}")
        left = [branch.last.path for branch in plan.branches if branch not in kept]
        trial.notes.append(f"the branches of {some(left)} stay dense, since with them {failure}")
        return exact

    def _extend(self, trial: Trial, mixtures: Sequence[Mixture]) -> _Measured:
        first = mixtures[0]
        if self.slices > 1 or not self.is_exact:
            raise RequestError(f"slices and init are for dense branches; {first.path} is a mixture already")
        plan = MoreExpertsPlan.of(trial, mixtures, self.experts, self.top_k, self.seed)
        _check_memory(trial, plan)
        if has_config(trial.model) and fits_config(trial.model):
            with trial.installed(plan, {}) as grown:
                if not fits_config(grown):
                    raise RequestError("the config has one number of experts for all blocks; grow them all")
        if not (exact := _verified(trial, plan)):
            advice = f"; top_k={first.top_k} is exact" if first.selection_bias and not plan.gaps else ""
            raise VerificationError(f"more experts are not exact with this router: {trial.failure}{advice}")
        if plan.gaps:
            trial.notes.append(
                "the selection bias keeps the new experts out; growkit.admit_experts lets them in"
            )
        return exact


def _measured(trial: Trial, plan: _Plan) -> _Measured:
    shares: dict[str, list[float]] = {}
    counter = counting_choices(trial.model, plan.mixtures, shares)
    return _Measured(plan, trial.difference(plan, {}, {0: counter}), shares)


def _verified(trial: Trial, plan: _Plan) -> _Measured | None:
    measured = _measured(trial, plan)
    return measured if trial.passes(plan, measured.difference) else None


def _check_memory(trial: Trial, plan: _Plan) -> None:
    sizes = [
        math.prod(derived.shape) * source.itemsize
        for derived in plan.change.derived.values()
        if not (source := trial.stored[derived.pieces[0].source]).is_cuda
    ]
    check_memory(0 if trial.is_on_disk else sum(sizes))
