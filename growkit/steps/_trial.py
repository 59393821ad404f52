"""Try plans on the user's model, which is put back after each."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from growkit.apply.spectral import keep_spectral_norms
from growkit.apply.tensors import grow_tensors
from growkit.couple.coupler import whole_module_types
from growkit.errors import Attempt, RequestError, VerificationError, refusing, some
from growkit.integrations.transformers import has_config
from growkit.limits import check_memory
from growkit.progress import announce
from growkit.reporting.report import GroupChange, Report
from growkit.reporting.unchanged import unchanged_layers
from growkit.steps._plan import Plan
from growkit.steps._step import Step
from growkit.torch_private import gradient_hooks
from growkit.trace.example import Example, Examples
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor, is_shapes_only
from growkit.trace.restore import restoring
from growkit.trace.tensors import count_parameters, named_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import promote, raised, tolerance
from growkit.verify.reference import Reference

Tensors = Mapping[str, torch.Tensor]


@dataclass
class Proof:
    """A plan that has passed verification, with all that it takes to put it into effect."""

    plan: Plan
    # The resized tensors, in the dtypes that the model has.
    tensors: Tensors
    report: Report
    # What the model computed before.
    reference: Reference
    # Whether the model's dtypes have rounded the tensors that were verified.
    is_rounded: bool
    tolerance: float
    # Edits that are not stored with the plan, such as the names of new classes.
    afterwards: list[Callable[[nn.Module], None]] = field(default_factory=list)
    # For the experts of mixtures, by their path, the share of them that a token uses.
    used: dict[str, float] = field(default_factory=dict)

    def install(self, model: nn.Module) -> None:
        self.plan.install(model, self.tensors)
        for edit in self.afterwards:
            edit(model)


def _check_gradient_hooks(name: str, old: torch.Tensor, new: torch.Tensor) -> None:
    text = f"a gradient hook on {name} does not take its new shape; remove the hook, or skip that layer"
    for hook in () if isinstance(old, LazyTensor) else gradient_hooks(old):
        with refusing(RequestError, text):
            hook(torch.zeros_like(new, dtype=old.dtype))


class Trial:
    """The model with its trace and its outputs, on which one step tries its plans.

    Make one inside `restoring(model)`, since it raises the model to float32.

    Args:
        earlier: The examples of the model's earlier growths.
        protect: Tensors whose old values may not be rewritten.
        is_on_disk: The model's lazy tensors are read from files, and the grown ones will be written to files.
    """

    def __init__(
        self,
        model: nn.Module,
        step: Step,
        examples: Examples,
        earlier: Sequence[Example] = (),
        protect: Sequence[str] = (),
        is_on_disk: bool = False,
    ) -> None:
        self.model, self.step, self.protect, self.is_on_disk = model, step, tuple(protect), is_on_disk
        # The tensors in their own dtypes.
        self.stored = named_tensors(model)
        self.examples = promote(model, examples)
        announce("Tracing")
        self.trace = trace_model(model, self.examples, whole_module_types(), [e.map(raised) for e in earlier])
        for towers in self.trace.idle_towers:
            # In the user's own code, the channels around layers that never ran are held instead.
            if has_config(towers.module):
                raise towers.refusal()
        announce("Running the original")
        self.reference = Reference(model, self.examples, self.trace)
        self.tolerance = tolerance(self.trace) if step.is_exact else math.inf
        self.notes: list[str] = []
        # Why the latest plan failed, if it did.
        self.failure = ""

    def prove(self, plan: Plan) -> Proof:
        """Verify the plan, and refuse it if it fails."""
        tensors = self.grow(plan)
        if not self.passes(plan, found := self.difference(plan, tensors)):
            raise VerificationError(
                f"{plan.kind} growth is not exact for this model: {self.failure}; "
                "leave layers out with skip=, or try another strategy"
            )
        return self.proof(plan, tensors, found)

    def grow(self, plan: Plan) -> Tensors:
        """Make the tensors that the plan resizes, in float32 or better."""
        sizes, gains = [0], 0
        for name, growth in plan.change.tensors.items():
            old = self.stored[name]
            size = 0 if old.is_cuda else math.prod(growth.new_shape(tuple(old.shape)))
            if isinstance(old, LazyTensor):
                # It is made by itself, and then replaces the old one or goes to disk.
                sizes.append(size * old.itemsize)
                gains += 0 if self.is_on_disk else (size - old.numel()) * old.itemsize
            else:
                gains += size * max(old.itemsize, 4)
        check_memory(gains + max(sizes))
        return {name: raised(tensor) for name, tensor in grow_tensors(self.stored, plan.change).items()}

    @contextmanager
    def installed(self, plan: Plan, tensors: Tensors) -> Iterator[nn.Module]:
        """Inside, the model is the grown one."""
        with restoring(self.model):
            plan.install(self.model, tensors)
            yield self.model

    def difference(self, plan: Plan, tensors: Tensors, watchers: Mapping[Any, Any] | None = None) -> float:
        """Measure how far the plan moves the outputs. It is infinite if the grown model does not run."""
        announce("Verifying the growth")
        with self.installed(plan, tensors) as grown, Attempt("the grown model") as attempt:
            watching = (watchers if watchers and not is_shapes_only() else {}).get
            found = self.reference.difference(grown, [plan.change], watching)
            self.failure = f"the output changes by {found:.1e} of its scale"
            return found
        self.failure = f"the grown model fails with {attempt.error}"
        return math.inf

    def passes(self, plan: Plan, found: float) -> bool:
        """Decide whether the difference that was `found` is only rounding."""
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
            plan.install(self.model, grow_tensors(named_tensors(self.model), plan.change))
            return reference.difference(self.model, [plan.change]) <= 1e-6

    @cached_property
    def _precise(self) -> tuple[Reference, float] | None:
        """The original in float64, if it runs so, and how far its usual precision is from that."""
        with restoring(self.model), Attempt("the original model in float64"):
            promote(self.model, self.examples, torch.float64)
            reference = self.reference.in_float64(self.model)
            pairs = zip(reference.cases, self.reference.cases, strict=True)
            return reference, max(difference(precise.outputs, usual.outputs) for precise, usual in pairs)
        return None

    def proof(
        self,
        plan: Plan,
        tensors: Tensors,
        found: float,
        groups: Sequence[GroupChange] = (),
        held: Collection[str] = (),
    ) -> Proof:
        """Write the report of a plan that passed with the difference that was `found`."""
        if self.step.is_exact:
            keep_spectral_norms(self.model, plan.change, tensors)
        with self.installed(plan, tensors) as grown:
            after = count_parameters(grown)
        for name, tensor in tensors.items():
            _check_gradient_hooks(name, self.stored[name], tensor)
        if unused := self.trace.unused:
            self.notes.append(f"no path reaches these, so they keep their size: {some(unused)}")
        if self.tolerance < found:
            self.notes.append("that difference is float32 rounding: in float64 it is below 1e-6")
        before, init = count_parameters(self.model), getattr(self.step, "init", "preserve")
        report = Report(plan.kind, init, list(groups), before, after, found, is_exact=self.step.is_exact)
        report.notes, report.layers = self.notes, plan.change.layers
        report.paths = [traced.path.label for traced in self.trace.paths]
        report.unchanged = unchanged_layers(self.trace, plan.change.tensors.keys(), report, held)
        stored = {name: tensor.to(self.stored[name].dtype) for name, tensor in tensors.items()}
        is_rounded = any(tensor.dtype != tensors[name].dtype for name, tensor in stored.items())
        pieces = (piece for derived in plan.change.derived.values() for piece in derived.pieces)
        is_rounded |= any(piece.rounds and self.stored[piece.source].itemsize < 4 for piece in pieces)
        return Proof(plan, stored, report, self.reference, is_rounded, max(self.tolerance, 2 * found))
