"""Try steps on the user's model, which is put back after each."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.tensors import grow_tensors
from growkit.couple.coupler import whole_module_types
from growkit.errors import Attempt, RequestError, VerificationError, refusing, some
from growkit.limits import check_memory
from growkit.plan.request import Request
from growkit.progress import announce
from growkit.reporting.report import GroupChange, Report
from growkit.reporting.unchanged import unchanged_layers
from growkit.steps._step import Step
from growkit.torch_private import gradient_hooks
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor
from growkit.trace.restore import restoring
from growkit.trace.tensors import count_parameters, is_lazy, make_lazy, named_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import promote, raised, tolerance
from growkit.verify.reference import Reference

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
    # What a copy must not use. Empty for growth in place, which frees them one by one.
    originals: Tensors

    def confirm(self, grown: nn.Module) -> None:
        """Verify the model that the user gets: a copy, say, or what a written file loads as."""
        announce("Verifying the result")
        with restoring(grown), refusing(VerificationError, "the grown model does not run"):
            promote(grown, self.request.examples)
            guard = None if self.request.inplace else _Apart(self.originals)
            # One case for each path: the latest, which is a probe where there is one.
            cases = list({case.path.label: case for case in self.reference.cases}.values())
            found = self.reference.difference(grown, [self.step], lambda _: guard, cases)
        if self.is_rounded:
            self.report.stored_difference = found
        elif not found <= self.tolerance:
            raise VerificationError(f"the grown model's output changes by {found:.1e} of its scale")


class _Apart(TorchFunctionMode):
    """Code can reach the original through a global name, which no copy could mend."""

    def __init__(self, originals: Tensors) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in originals.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in filter(None, map(self.names.get, map(id, args))):
            raise RequestError(
                f"a copy of this model would go on using the original's {name}; pass inplace=True"
            )
        return func(*args, **(kwargs or {}))


def _check_gradient_hooks(name: str, old: torch.Tensor, new: torch.Tensor) -> None:
    text = f"a gradient hook on {name} does not take its new shape; remove the hook, or skip that layer"
    for hook in () if isinstance(old, LazyTensor) else gradient_hooks(old):
        with refusing(RequestError, text):
            hook(torch.zeros_like(new, dtype=old.dtype))


class Trial:
    """Make one inside `restoring(model)`. It raises the model to float32."""

    def __init__(self, model: nn.Module, request: Request) -> None:
        self.model, self.request, self._is_on_disk = model, request, is_lazy(model)
        is_large = sum(p.numel() * p.itemsize for p in model.parameters()) > _LAZY_BYTES
        if request.lazy and request.batches is None and is_large and not self._is_on_disk:
            make_lazy(model)
        self._stored = named_tensors(model)
        self.examples = promote(model, request.examples)
        earlier = [example.map(raised) for example in request.earlier]
        announce("Tracing")
        self.trace = trace_model(model, self.examples, whole_module_types(), earlier)
        announce("Running the original")
        self.reference = Reference(model, self.examples, self.trace)
        self.reference.lets_outputs_widen = bool(request.only)
        self.tolerance = tolerance(self.trace) if request.is_exact else math.inf
        self.notes: list[str] = []
        self.failure = ""

    def prove(self, step: Step) -> Growth:
        tensors = self.grow(step)
        if not self.passes(step, found := self.difference(step, tensors)):
            raise VerificationError(
                f"{step.kind} growth is not exact for this model: {self.failure}; "
                "leave layers out with skip=, or try another strategy"
            )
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

    def difference(self, step: Step, tensors: Tensors, watchers: Mapping[Any, Any] | None = None) -> float:
        announce("Verifying the growth")
        with self.installed(step, tensors) as grown, Attempt("the grown model") as attempt:
            found = self.reference.difference(grown, [step], (watchers or {}).get)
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
            promote(self.model, self.examples, torch.float64)
            step.install(self.model, grow_tensors(named_tensors(self.model), step))
            return reference.difference(self.model, [step]) <= 1e-6

    @cached_property
    def _precise(self) -> tuple[Reference, float] | None:
        """The original in float64, if it runs so, and how far its usual precision is from that."""
        with restoring(self.model), Attempt("the original model in float64"):
            promote(self.model, self.examples, torch.float64)
            reference = self.reference.in_float64(self.model)
            pairs = zip(reference.cases, self.reference.cases, strict=True)
            return reference, max(difference(precise.outputs, usual.outputs) for precise, usual in pairs)
        return None

    def growth(
        self,
        step: Step,
        tensors: Tensors,
        found: float,
        groups: Sequence[GroupChange] = (),
        held: Collection[str] = (),
    ) -> Growth:
        """For a step that passed, with the difference that was `found`."""
        with self.installed(step, tensors) as grown:
            after = count_parameters(grown)
        for name, tensor in tensors.items():
            _check_gradient_hooks(name, self._stored[name], tensor)
        if unused := self.trace.unused:
            self.notes.append(f"no path reaches these, so they keep their size: {some(unused)}")
        if self.tolerance < found:
            self.notes.append("that difference is float32 rounding: in float64 it is below 1e-6")
        before = count_parameters(self.model)
        report = Report(step.kind, self.request.init, list(groups), before, after, found, notes=self.notes)
        report.layers, report.description = step.extended(), step.describe()
        report.paths = [traced.path.label for traced in self.trace.paths]
        report.unchanged = unchanged_layers(self.trace, step.tensors.keys(), report, held)
        stored = {name: tensor.to(self._stored[name].dtype) for name, tensor in tensors.items()}
        is_rounded = any(tensor.dtype != tensors[name].dtype for name, tensor in stored.items())
        limit = max(self.tolerance, 2 * found)
        originals = {} if self.request.inplace else self._stored
        return Growth(self.request, step, stored, report, self.reference, is_rounded, limit, originals)
