"""Try steps on the user's model, which is put back after each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from growkit.apply.tensors import grow_tensors
from growkit.couple.coupler import whole_module_types
from growkit.errors import Attempt, VerificationError, refusing, some
from growkit.limits import check_memory
from growkit.plan.request import Request
from growkit.reporting.report import GroupChange, Report
from growkit.steps._step import Step
from growkit.trace.lazy import LazyTensor
from growkit.trace.recorder import trace_model
from growkit.trace.restore import restoring
from growkit.trace.tensors import count_parameters, is_lazy, make_lazy, named_tensors
from growkit.verify.precision import promote, raised, tolerance
from growkit.verify.reference import Reference, difference

Tensors = Mapping[str, torch.Tensor]
# Below this size, memory matters less than the time that lazy tensors cost.
_LAZY_BYTES = 2**28


@dataclass(frozen=True)
class Growth:
    """A step that has been proved, and has not yet changed anything."""

    request: Request
    step: Step
    # The grown tensors, in the dtypes that the model has.
    tensors: Tensors
    report: Report
    reference: Reference
    # Whether those dtypes have rounded the tensors that were proved.
    is_rounded: bool
    tolerance: float

    def confirm(self, grown: nn.Module) -> None:
        """Verify the model that the user gets: a copy, say, or what a written file loads as."""
        with restoring(grown), refusing(VerificationError, "the grown model does not run"):
            promote(grown, self.request.example)
            found = self.reference.difference(grown, [self.step], cases=1)
        if self.is_rounded:
            self.report.stored_difference = found
        elif not found <= self.tolerance:
            raise VerificationError(f"the grown model's output changes by {found:.1e} of its scale")


class Trial:
    """Make one inside `restoring(model)`. It raises the model to float32."""

    def __init__(self, model: nn.Module, request: Request) -> None:
        self.model, self.request, self._is_on_disk = model, request, is_lazy(model)
        is_large = sum(p.numel() * p.itemsize for p in model.parameters()) > _LAZY_BYTES
        if request.lazy and request.batches is None and is_large and not self._is_on_disk:
            make_lazy(model)
        self._stored = named_tensors(model)
        self.example = promote(model, request.example)
        self.trace = trace_model(model, self.example, whole_module_types())
        self.reference = Reference(model, self.example, self.trace.train_modules)
        self.tolerance = tolerance(self.trace) if request.is_exact else math.inf
        self.notes: list[str] = []
        self.failure = ""

    def prove(self, step: Step) -> Growth:
        tensors = self.grow(step)
        if not self.passes(step, found := self.difference(step, tensors)):
            raise VerificationError(f"{step.kind} growth is not exact for this model: {self.failure}")
        return self.growth(step, tensors, found)

    def grow(self, step: Step) -> Tensors:
        sizes, gains = [0], 0
        for name, growth in step.tensors.items():
            old = self._stored[name]
            size = 0 if old.is_cuda else math.prod(growth.new_shape(tuple(old.shape)))
            if isinstance(old, LazyTensor):
                # It is made by itself, and then replaces the old one or goes to disk.
                sizes.append(size * old.itemsize)
                gains += 0 if self._is_on_disk else (size - old.numel()) * old.itemsize
            else:
                gains += size * max(old.itemsize, 4)
        check_memory(gains + max(sizes))
        return {name: raised(tensor) for name, tensor in grow_tensors(self._stored, step).items()}

    @contextmanager
    def installed(self, step: Step, tensors: Tensors) -> Iterator[nn.Module]:
        with restoring(self.model):
            step.install(self.model, tensors)
            yield self.model

    def difference(self, step: Step, tensors: Tensors, calibrator: Any = None) -> float:
        with self.installed(step, tensors) as grown, Attempt("the grown model") as attempt:
            found = self.reference.difference(grown, [step], calibrator)
            self.failure = f"the output changes by {found:.1e} of its scale"
            return found
        self.failure = f"the grown model fails with {attempt.error}"
        return math.inf

    def passes(self, step: Step, found: float) -> bool:
        if found <= self.tolerance or found == math.inf:
            return found < math.inf
        # Deep networks can amplify float32 rounding past the tolerance; a real fault survives float64.
        if self.tolerance <= 1e-9 or self._precise is None:
            return False
        reference, rounding = self._precise
        if found > 100 * rounding:
            return False
        with restoring(self.model):
            promote(self.model, self.example, torch.float64)
            step.install(self.model, grow_tensors(named_tensors(self.model), step))
            return reference.difference(self.model, [step]) <= 1e-6

    @cached_property
    def _precise(self) -> tuple[Reference, float] | None:
        """The original in float64, if it runs so, and how far its usual precision is from that."""
        with restoring(self.model), Attempt("the original model in float64"):
            example = promote(self.model, self.example, torch.float64)
            reference = Reference(self.model, example, self.trace.train_modules)
            pairs = zip(reference.cases, self.reference.cases, strict=False)
            return reference, max(difference(precise, usual) for (_, precise), (_, usual) in pairs)
        return None

    def growth(
        self, step: Step, tensors: Tensors, found: float, groups: Sequence[GroupChange] = ()
    ) -> Growth:
        """For a step that passed, with the difference that was `found`."""
        with self.installed(step, tensors) as grown:
            after = count_parameters(grown)
        if unused := self.trace.unused:
            self.notes.append(
                f"the forward pass never touched these, so they keep their size: {some(unused)}"
            )
        if self.tolerance < found:
            self.notes.append("that difference is float32 rounding: in float64 it is below 1e-6")
        before = count_parameters(self.model)
        report = Report(step.kind, self.request.init, list(groups), before, after, found, notes=self.notes)
        report.layers, report.description = step.extended(), step.describe()
        stored = {name: tensor.to(self._stored[name].dtype) for name, tensor in tensors.items()}
        is_rounded = any(tensor.dtype != tensors[name].dtype for name, tensor in stored.items())
        limit = max(self.tolerance, 2 * found)
        return Growth(self.request, step, stored, report, self.reference, is_rounded, limit)
