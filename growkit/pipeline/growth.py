"""Prove every step of a growth, while the model stays as it is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.optimizer import check_optimizer
from growkit.errors import NothingToGrowError, RequestError, UnreachableError, VerificationError, refusing
from growkit.pipeline.analysis import core_of
from growkit.pipeline.examples import make_examples
from growkit.pipeline.history import History, history_of
from growkit.plan.change import Change, renamed_by
from growkit.progress import announce
from growkit.reporting.experts import count_active
from growkit.reporting.merging import merged
from growkit.reporting.report import Report
from growkit.steps import Proof, Step, Trial
from growkit.trace.example import Examples
from growkit.trace.restore import restoring
from growkit.trace.tensors import is_lazy, make_lazy
from growkit.verify.precision import HALF_TOLERANCE, promote
from growkit.verify.reference import widen_example

# Below this size, memory matters less than the time that lazy tensors cost.
_LAZY_BYTES = 2**28


class RoundingError(VerificationError):
    """A growth fails once its weights are rounded to 16 bits."""


@dataclass(frozen=True)
class Growth:
    """Steps that have been proved one after another, and have not yet changed anything."""

    steps: Sequence[Step]
    proofs: Sequence[Proof]
    examples: Examples
    report: Report
    inplace: bool

    @property
    def changes(self) -> list[Change]:
        return [proof.plan.change for proof in self.proofs]

    def check(self, optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> None:
        """Refuse an optimizer of these parameters that can't be carried through the steps. None passes."""
        for change in self.changes if optimizer is not None else ():
            parameters = {change.renamed(name): parameter for name, parameter in parameters.items()}
            check_optimizer(optimizer, parameters, change)

    def confirm(self, grown: nn.Module, originals: Mapping[str, torch.Tensor] | None = None) -> None:
        """Compare the model that the user gets with the original: a copy, say, or what a file loads as.

        `originals` are tensors that it must not use.
        """
        announce("Verifying the result")
        reference = self.proofs[0].reference
        with restoring(grown), refusing(VerificationError, "the grown model does not run"):
            if self.inplace:
                save_memory(grown)
            promote(grown, self.examples)
            guard = _SharingGuard(originals) if originals else None
            # One case for each path: the latest, which has fresh inputs where any ran.
            cases = list({case.path.label: case for case in reference.cases}.values())
            found = reference.difference(grown, self.changes, lambda _: guard, cases)
            if (is_rounded := any(p.is_rounded for p in self.proofs)) and found > HALF_TOLERANCE / 2:
                found = reference.difference(grown, self.changes)
        if not found <= sum(proof.tolerance for proof in self.proofs) + HALF_TOLERANCE * is_rounded:
            error = RoundingError if is_rounded else VerificationError
            raise error(f"the grown model's output changes by {found:.1e} of its scale")
        if is_rounded:
            self.report.stored_difference = max(found, self.report.stored_difference or 0)
        elif len(self.proofs) > 1:
            self.report.difference = max(self.report.difference, found)


class _SharingGuard(TorchFunctionMode):
    """Refuses a copy that uses the original's tensors, as code does that reaches them by a global name."""

    def __init__(self, originals: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in originals.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in filter(None, map(self.names.get, map(id, args))):
            raise RequestError(
                f"a copy of this model would go on using the original's {name}; pass inplace=True"
            )
        return func(*args, **(kwargs or {}))


def save_memory(model: nn.Module) -> None:
    """Make a large model lazy, so that its grown or float32 weights exist only while they are used."""
    if sum(parameter.numel() * parameter.itemsize for parameter in model.parameters()) > _LAZY_BYTES:
        make_lazy(model)


def prepare(
    model: nn.Module,
    steps: Sequence[Step],
    examples: Examples,
    *,
    inplace: bool = False,
    protect: Sequence[str] = (),
    saves_memory: bool = False,
    checks_rounding: bool = True,
) -> Growth:
    """Trace, plan and verify each step on the result of those before it. The model is left as it was.

    `protect` names tensors whose old values may not be rewritten. `saves_memory` makes a large model lazy.
    Without `checks_rounding`, which takes a pass over the weights, `confirm` may raise a `RoundingError`.
    """
    core = core_of(model)
    growth = _proved(core, steps, examples, inplace, protect, saves_memory)
    if not checks_rounding or (found := _rounding(core, growth, saves_memory)) <= HALF_TOLERANCE:
        return growth
    text = f"rounding to 16 bits would change the output by {found:.1e} of its scale"
    advice = "convert the model first, with --dtype float32 or model.float()"
    if not any(getattr(step, "strict", False) for step in steps):
        del growth
        # Nearly all of the rounding is in old weights that a wider norm has rescaled.
        short = [name for name, parameter in core.named_parameters() if parameter.itemsize == 2]
        with suppress(NothingToGrowError, RequestError, UnreachableError):
            growth = _proved(core, steps, examples, inplace, [*protect, *short], saves_memory)
            if _rounding(core, growth, saves_memory) <= HALF_TOLERANCE:
                growth.report.notes.append(f"no old weight is rescaled, since {text}; or {advice}")
                return growth
    raise VerificationError(f"{text}; {advice}")


def _rounding(model: nn.Module, growth: Growth, saves_memory: bool) -> float:
    """Measure how far an exact growth moves the outputs once its computed values are stored in 16 bits."""
    if not (growth.report.is_exact and any(p.is_rounded and p.plan.change.rounds for p in growth.proofs)):
        return 0.0
    announce("Verifying the rounded weights")
    with restoring(model), refusing(VerificationError, "the grown model does not run"):
        if saves_memory:
            save_memory(model)
        for proof in growth.proofs:
            proof.install(model)
        promote(model, growth.examples)
        growth.report.stored_difference = growth.proofs[0].reference.difference(model, growth.changes)
    return growth.report.stored_difference


def _proved(
    core: nn.Module,
    steps: Sequence[Step],
    examples: Examples,
    inplace: bool,
    protect: Sequence[str],
    saves_memory: bool,
) -> Growth:
    current, history = examples, history_of(core) or History()
    earlier, is_on_disk = make_examples(history.examples, core), is_lazy(core)
    done, proofs, changes = list[Step](), list[Proof](), list[Change]()
    reviews: list[str] = []

    def prove(step: Step) -> None:
        nonlocal current, earlier
        for part in step.parts(core, changes):
            if part is not step:
                prove(part)
                continue
            with restoring(core):
                protected = [renamed_by(changes, name) for name in protect]
                proof = step.prove(Trial(core, step, current, earlier, protected, is_on_disk))
            proof.plan.check_after([*history.plans, *(each.plan for each in proofs)])
            proof.install(core)
            done.append(step)
            proofs.append(proof)
            changes.append(change := proof.plan.change)
            current = Examples(widen_example(example, change) for example in current)
            earlier = [widen_example(example, change) for example in earlier]
        reviews.extend(step.review(core, current))

    with restoring(core):
        if saves_memory and not any(step.needs_gradients for step in steps):
            save_memory(core)
        for step in steps:
            prove(step)
        for number, proof in enumerate(proofs, 1):
            if proof.used:
                proof.report.active_parameters = count_active(core, proof.used, changes[number:])
    if all(change == Change() for change in changes):
        notes = [note for proof in proofs for note in proof.report.notes]
        raise NothingToGrowError("; ".join(["the model has all that was asked for already", *notes[:1]]))
    # The result is confirmed against the first step's reference, so the later steps have their say in it.
    for proof in proofs[1:]:
        with restoring(core):
            if saves_memory:
                save_memory(core)
            proofs[0].reference = proof.plan.comparable(proofs[0].reference, core)
    proofs[-1].report.notes += reviews
    for number, proof in enumerate(proofs, 1):
        layers = [renamed_by(changes[number:], layer) for layer in proof.report.layers]
        proof.report.description = proof.plan.describe(layers)
    return Growth(done, proofs, examples, merged([proof.report for proof in proofs], changes), inplace)
