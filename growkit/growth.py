"""Plan one growth and prove it on a borrowed model. Nothing here changes the user's model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from growkit.analysis import has_config, unused_parameters
from growkit.apply.calibrate import calibrate
from growkit.apply.gradmax import Loss, maximise_gradient
from growkit.apply.modules import install
from growkit.apply.tensors import grow_tensors
from growkit.couple.coupler import whole_module_types
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import Dim, hold
from growkit.errors import GrowkitError, NothingToGrowError, VerificationError, first_line, some
from growkit.limits import check_memory, without_collector
from growkit.plan.layers import plan_layers
from growkit.plan.planner import Planner
from growkit.plan.request import Request
from growkit.plan.steps import Step, Widen
from growkit.summary import GroupChange, Report
from growkit.trace.borrow import borrowed, defer_large, named_tensors
from growkit.trace.example import Example, map_tensors
from growkit.trace.recorder import Trace, trace_model
from growkit.verify import Reference, difference, find_faults, promote, tolerance, widen_example

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Growth:
    step: Step
    # The grown tensors, in the dtypes that the model has.
    tensors: Tensors
    report: Report


def prepare(
    model: nn.Module,
    example: Example,
    request: Request,
    *,
    strict: bool = False,
    data: tuple[Sequence[Any], Loss] | None = None,
    frugal: bool = False,
) -> Growth:
    """`data` holds the batches and the loss for gradmax.

    With `frugal`, large grown tensors are deferred: made again for each check, and never all held at once.
    """
    dtypes = {name: tensor.dtype for name, tensor in named_tensors(model).items()}
    with borrowed(model):
        if frugal and data is None and request.strategy == "widen":
            defer_large(model)
        example = promote(model, example)
        trial = _Trial(model, example, trace_model(model, example, whole_module_types()), request, data)
        growth = trial.widen(strict) if request.strategy == "widen" else trial.add_layers()
        stored = {name: tensor.to(dtypes[name]) for name, tensor in growth.tensors.items()}
        if any(tensor.dtype != growth.tensors[name].dtype for name, tensor in stored.items()):
            rounded = {name: tensor.to(growth.tensors[name].dtype) for name, tensor in stored.items()}
            growth.report.stored_difference = trial.difference(growth.step, rounded)
    return replace(growth, tensors=stored)


@without_collector()
def first_plan(model: nn.Module, trace: Trace, request: Request, notes: list[str]) -> tuple[Planner, Widen]:
    """The plan of the most conservative kind that grows anything."""
    if request.native and has_config(model):
        try:
            planner = Planner(model, trace, request, by_config=True)
            if (step := planner.plan()).tensors:
                return planner, step
            notes.append("the model's config can't express any such growth")
        except NothingToGrowError:
            notes.append("the model's config can't express any such growth")
        except GrowkitError:
            raise
        except Exception as error:
            notes.append(f"the model could not be rebuilt from its config ({first_line(error)})")
    planner = Planner(model, trace, request, by_config=False)
    if (step := planner.plan()).tensors:
        return planner, step
    doubler = Planner(model, trace, request, by_config=False, whole_multiples=True)
    if (step := doubler.plan()).tensors:
        notes.append("these widths are exact only at whole multiples, and nothing else can grow")
        return doubler, step
    raise _nothing_to_grow(planner)


def _nothing_to_grow(planner: Planner) -> NothingToGrowError:
    holds = [(group.name, group.dim.hold) for group in planner.groups if group.dim.hold]
    telling = [item for item in holds if item[1].cause is not Cause.INTERFACE] or holds
    reasons = "; ".join(f"{name}: {why.reason}" for name, why in telling[:3])
    more = f"; and {len(telling) - 3} more" if len(telling) > 3 else ""
    return NothingToGrowError(f"nothing can grow ({reasons or 'no layer writes any channels'}{more})")


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


class _Trial:
    def __init__(
        self,
        model: nn.Module,
        example: Example,
        trace: Trace,
        request: Request,
        data: tuple[Sequence[Any], Loss] | None,
    ) -> None:
        self.model, self.example, self.trace, self.request, self.data = model, example, trace, request, data
        self.reference = Reference(model, example, trace.train_modules)
        self.tolerance = tolerance(trace) if request.is_exact else math.inf
        self.notes: list[str] = []
        self.failure = ""

    @contextmanager
    def installed(self, step: Step, tensors: Tensors) -> Iterator[nn.Module]:
        with borrowed(self.model):
            install(self.model, step, tensors)
            yield self.model

    def difference(self, step: Step, tensors: Tensors) -> float:
        with self.installed(step, tensors) as grown:
            try:
                found = self.reference.difference(grown, [step])
            except Exception as error:
                self.failure = f"the grown model fails with {first_line(error)}"
                return math.inf
        self.failure = f"the output changes by {found:.1e} of its scale"
        return found

    def passes(self, step: Step, found: float) -> bool:
        if found <= self.tolerance or found == math.inf:
            return found < math.inf
        # Deep networks can amplify float32 rounding past the tolerance; a real fault survives float64.
        if self.tolerance <= 1e-9 or self._precise is None:
            return False
        reference, rounding = self._precise
        if found > 100 * rounding:
            return False
        with borrowed(self.model):
            promote(self.model, self.example, torch.float64)
            tensors = grow_tensors(named_tensors(self.model), step) if isinstance(step, Widen) else {}
            install(self.model, step, tensors)
            return reference.difference(self.model, [step]) <= 1e-6

    @cached_property
    def _precise(self) -> tuple[Reference, float] | None:
        """The original in float64, if it runs so, and how far its usual precision is from that."""
        with borrowed(self.model):
            try:
                example = promote(self.model, self.example, torch.float64)
                reference = Reference(self.model, example, self.trace.train_modules)
            except Exception:
                return None
        pairs = zip(reference.cases, self.reference.cases, strict=False)
        return reference, max(difference(precise, usual) for (_, precise), (_, usual) in pairs)

    def _report(self, step: Step, tensors: Tensors, found: float, groups: list[GroupChange]) -> Report:
        with self.installed(step, tensors) as grown:
            after = count_parameters(grown)
        if unused := unused_parameters(self.trace):
            self.notes.append(
                f"the forward pass never touched these, so they keep their size: {some(unused)}"
            )
        if self.tolerance < found:
            self.notes.append("that difference is float32 rounding: in float64 it is below 1e-6")
        layers = [] if isinstance(step, Widen) else list(step.layers)
        request = self.request
        return Report(
            request.strategy,
            request.init,
            groups,
            count_parameters(self.model),
            after,
            found,
            None,
            layers,
            self.notes,
        )

    def add_layers(self) -> Growth:
        step = plan_layers(self.model, self.trace, self.request)
        found = self.difference(step, {})
        if not self.passes(step, found):
            raise VerificationError(f"{step.kind} growth is not exact for this model: {self.failure}")
        return Growth(step, {}, self._report(step, {}, found, []))

    def widen(self, strict: bool) -> Growth:
        planner, step = first_plan(self.model, self.trace, self.request, self.notes)
        check_memory(named_tensors(self.model), step)
        while True:
            tensors = self._grow(planner, step)
            found = self.difference(step, tensors)
            if self.passes(step, found):
                return Growth(step, tensors, self._report(step, tensors, found, changes(planner)))
            del tensors
            self._hold_faults(planner, strict)
            if not (step := planner.plan()).tensors:
                raise _nothing_to_grow(planner)

    def _grow(self, planner: Planner, step: Widen) -> Tensors:
        tensors = grow_tensors(named_tensors(self.model), step)
        if self.request.init not in ("random", "zero"):
            # A constant example, such as zeros, shows nothing of what a row does.
            is_flat = any(
                t.is_floating_point() and t.numel() > 1 and not t.std() for t in self.example.tensors()
            )
            probe = widen_example(self.reference.cases[-1][0] if is_flat else self.example, step)
            with self.installed(step, tensors) as grown:
                try:
                    calibrate(grown, probe, self.trace.train_modules, planner.coupling, step, tensors)
                except Exception:
                    return tensors  # Verification meets the same error, and finds its cause.
                if self.data:
                    batches, loss = self.data
                    raised = [
                        map_tensors(b, lambda t: t.float() if t.is_floating_point() and t.itemsize < 4 else t)
                        for b in batches
                    ]
                    maximise_gradient(grown, step, tensors, raised, loss)
        return tensors

    def _hold_faults(self, planner: Planner, strict: bool) -> None:
        failures: dict[Dim, str] = {}

        def passes(part: Collection[Dim]) -> bool:
            step = planner.plan(part)
            if self.passes(step, self.difference(step, grow_tensors(named_tensors(self.model), step))):
                return True
            failures.update(dict.fromkeys(part, self.failure))
            return False

        overall, roots = self.failure, list(planner.amounts)
        if not passes([]):
            raise VerificationError(
                f"the model gives another result on each call, even in eval mode: {self.failure}"
            )
        faults = find_faults(roots, passes)
        names = [group.name for group in planner.groups if planner.sizes.roots_of(group.dim).keys() & faults]
        if strict:
            raise VerificationError(f"growing {some(names)} is not exact: {overall}")
        for root in faults:
            hold(root, Hold(Cause.VERIFICATION, f"it failed verification: {failures.get(root, overall)}"))
        self.notes.append(f"held after failing verification: {some(names)}")


def changes(planner: Planner) -> list[GroupChange]:
    changes = []
    for group in planner.groups:
        why, added = group.dim.hold, planner.growth.get(group.dim, 0) * group.unit
        asked = planner.exact_amounts.get(group.dim) or planner.request.wanted(group.width)
        reason, cause = (why.reason, why.cause.name.lower()) if why else (None, None)
        changes.append(
            GroupChange(
                group.name, group.width, group.width + added, asked, planner.step_of(group), reason, cause
            )
        )
    return changes
