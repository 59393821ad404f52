"""Compare two checkpoints by what they compute."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from growkit.errors import VerificationError, refusing
from growkit.integrations.transformers import has_config
from growkit.pipeline.history import History, history_of
from growkit.plan.resizing import AxisGrowth, Resizing, Run, TensorGrowth
from growkit.progress import announce
from growkit.sources.examples import examples_before
from growkit.sources.new_tokens import without_new_tokens
from growkit.sources.opening import open_source
from growkit.trace.explore import trace_model
from growkit.verify.precision import HALF_TOLERANCE, TOLERANCES, promote
from growkit.verify.reference import Reference, run


class Comparison(NamedTuple):
    parameters: tuple[int, int]
    difference: float
    tolerance: float
    # The new weights are stored in 16 bits, and growth had to round some of them.
    is_half: bool


def _added_outputs(reference: Reference, model: nn.Module) -> list[Resizing]:
    """An ordinary transformers folder keeps no plan. New classes come after the old ones."""
    if not has_config(model):
        return []
    example, old, _ = reference.cases[0]
    grown = {}
    for index, (a, b) in enumerate(zip(old, run(model, example), strict=False)):
        if a.ndim == b.ndim and a.ndim and a.shape[-1] < b.shape[-1]:
            grown[index] = TensorGrowth(
                (AxisGrowth(a.ndim - 1, (Run(a.shape[-1], b.shape[-1] - a.shape[-1]),)),)
            )
    return [Resizing(outputs=grown)]


def compare_sources(old: str, new: str, model: str | None, shapes: Sequence[Sequence[int]]) -> Comparison:
    after = open_source(new, model)
    later = history_of(after.model) or History()
    # A bare file that fits several models is the one that the new file says it was grown as.
    if model is None and later.architecture and later.architecture.library in ("torchvision", "timm"):
        before = open_source(old, None, shapes, fallback=str(later.architecture))
    else:
        before = open_source(old, model, shapes)
    earlier = history_of(before.model) or History()
    stored = examples_before(later, before.model, later.plans[len(earlier.plans) :])
    if stored and not shapes and not has_config(before.model):
        before.example = stored[0]
    steps = [plan.change for plan in later.plans[len(earlier.plans) :]]
    counts = [sum(parameter.numel() for parameter in source.model.parameters()) for source in (before, after)]
    is_half = any(parameter.itemsize < 4 for parameter in after.model.parameters())
    was_narrowed = next(before.model.parameters()).dtype != next(after.model.parameters()).dtype
    is_half &= was_narrowed or not steps or any(step.rounds for step in steps)
    dtype = torch.promote_types(*(next(source.model.parameters()).dtype for source in (before, after)))
    dtype = torch.promote_types(dtype, torch.float32)
    example = promote(before.model, before.example, dtype)
    promote(after.model, example, dtype)
    announce("Running the old model")
    trace = trace_model(before.model, example, earlier=stored)
    reference = Reference(before.model, example, trace)
    reference = without_new_tokens(reference, before, after)
    for plan in later.plans[len(earlier.plans) :]:
        reference = plan.comparable(reference, before.model)
    announce("Running the new model")
    with refusing(VerificationError, f"{new} does not run on the inputs of {old}"):
        found = reference.difference(after.model, steps or _added_outputs(reference, after.model))
    if found == math.inf:
        raise VerificationError("the two models give outputs of different shapes, or one gives NaN")
    return Comparison(
        (counts[0], counts[1]), found, HALF_TOLERANCE if is_half else TOLERANCES[torch.float32], is_half
    )
