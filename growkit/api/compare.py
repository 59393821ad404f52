"""Compare two checkpoints by what their user gets from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, VerificationError, refusing
from growkit.integrations import sentence_transformers, tokenizers
from growkit.integrations.labels import class_names
from growkit.integrations.transformers import has_config, output_width
from growkit.pipeline.history import History, history_of
from growkit.plan.resizing import AxisGrowth, Resizing, Run, TensorGrowth
from growkit.progress import announce
from growkit.sources.examples import examples_before
from growkit.sources.locating import preprocessing_beside
from growkit.sources.new_tokens import without_new_tokens
from growkit.sources.opening import Source, open_source
from growkit.sparse.discriminant import scores
from growkit.sparse.routed_model import RoutedModel
from growkit.store import run_note
from growkit.trace.explore import trace_model
from growkit.trace.tensors import count_parameters, named_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import HALF_TOLERANCE, TOLERANCES, promote, tolerance
from growkit.verify.reference import Reference, follow, run
from growkit.verify.rounding import add_rounding_noise, undo_rounding

# Real rounding may move the outputs this many times as far as one draw of noise of its size does.
_SPREAD = 4


@dataclass
class Comparison:
    parameters: tuple[int, int]
    # Between the outputs, relative to their scale, with the weights as they are stored.
    difference: float
    tolerance: float
    # For 16-bit weights: the difference that their rounding does not explain, and its tolerance.
    unrounded: tuple[float, float] | None = None
    # What else differs, such as the names of the classes.
    others: list[str] = field(default_factory=list)

    def passes(self) -> bool:
        found, limit = self.unrounded or (0, 0)
        return self.difference <= self.tolerance and found <= limit and not self.others


def compare_sources(
    old: str,
    new: str,
    model: str | None,
    shapes: Sequence[Sequence[int]],
    trust_remote_code: bool | None = None,
) -> Comparison:
    """Run the models of two sources on the same inputs, and compare their class names and preprocessing."""
    options: dict[str, Any] = {"may_guess": True, "trust_remote_code": trust_remote_code}
    after = open_source(new, model, **options)
    # A bare file that fits several models is the one that the new file says it was grown as.
    is_named = after.architecture and after.architecture.library in ("torchvision", "timm")
    before = open_source(old, model, shapes, str(after.architecture) if is_named else None, **options)
    kinds = [source.kind or "plain" for source in (before, after)]
    if kinds[0] != kinds[1]:
        raise VerificationError(f"{old} is a {kinds[0]} model, and {new} a {kinds[1]} one")
    counts = count_parameters(before.model), count_parameters(after.model)
    others = list(_other_facts(before, after))
    with refusing(VerificationError, f"{new} does not run on the inputs of {old}"):
        if kinds[0] == "plain":
            result = Comparison(counts, *_compare_networks(before, after, shapes), others)
        else:
            found = difference(*(_decisions(source, before) for source in (before, after)))
            result = Comparison(counts, found, TOLERANCES[torch.float32], None, others)
    if result.difference == math.inf:
        raise VerificationError("the two models give outputs of different shapes, or one gives NaN")
    return result


def _compare_networks(
    before: Source, after: Source, shapes: Sequence[Sequence[int]]
) -> tuple[float, float, tuple[float, float] | None]:
    """Return the difference, its tolerance, and both without the rounding to 16 bits if there was any."""
    earlier, later = (history_of(source.model) or History() for source in (before, after))
    plans = later.plans[len(earlier.plans) :]
    stored = examples_before(later, before.model, plans)
    example = stored[0] if stored and not shapes and not has_config(before.model) else before.example
    dtypes = {name: tensor.dtype for name, tensor in named_tensors(after.model).items()}
    is_double = any(next(source.model.parameters()).itemsize == 8 for source in (before, after))
    dtype = torch.float64 if is_double else torch.float32
    example = promote(before.model, example, dtype)
    promote(after.model, example, dtype)
    announce("Running the old model")
    trace = trace_model(before.model, example, earlier=stored)
    for towers in trace.idle_towers:
        if has_config(towers.module):
            raise towers.refusal()
    reference, limit = (
        Reference(before.model, example, trace),
        max(tolerance(trace), TOLERANCES[torch.float32]),
    )
    reference = without_new_tokens(reference, before, after)
    for plan in plans:
        reference = plan.comparable(reference, before.model)
    steps = [plan.change for plan in plans] or _added_outputs(reference, after.model)
    announce("Running the new model")
    found = reference.difference(after.model, steps)
    tensors = named_tensors(after.model)
    if found <= limit or not (exact := undo_rounding(named_tensors(before.model), tensors, dtypes)):
        return found, limit, None
    announce("Running the new model without its rounding")
    if (left := reference.difference(after.model, steps)) > limit:
        grown = Reference(after.model, follow(reference.cases[0].path, steps).example)
        add_rounding_noise(tensors, exact, dtypes)
        limit += _SPREAD * grown.difference(after.model, [])
    return found, HALF_TOLERANCE, (left, min(limit, HALF_TOLERANCE))


def _added_outputs(reference: Reference, model: nn.Module) -> list[Resizing]:
    """Find new classes in an ordinary transformers folder, which keeps no plan. They follow the old ones."""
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


@torch.no_grad()
def _decisions(source: Source, before: Source) -> list[torch.Tensor]:
    """Run a classifier or a routed model on noise, and return all that decides its answers.

    Noise is routed to one task, so each task's network and the router's scores are listed too.
    """
    model: Any = source.whole_model().float()
    if not isinstance(model, RoutedModel):
        generator = torch.Generator().manual_seed(0)
        pixels = torch.rand(4, 3, *[model.preprocessing.size] * 2, generator=generator)
        return [model(model.preprocessing.normalize(pixels))]
    assert model.router is not None
    x, routes = before.example.to(torch.float32), model.routes()
    found = [
        x.call(model),
        model.router.distances(model.features(x)),
        model.router.tasks,
        model.router.classes,
    ]
    for task in model.router.tasks.unique().tolist():
        found.append(model.masked(task, model.run_task(task, x)))
        if str(task) in routes.discriminants:
            found.append(scores(routes.discriminants[str(task)], model.task_features(task, x, routes)[1]))
    return [*found, torch.tensor(min(model.blend, 1e30))]


def _other_facts(before: Source, after: Source) -> Iterator[str]:
    """Name what differs around the two networks. What only one of the sources states is not compared."""
    old, new = map(_facts, (before, after))
    if old["names"] and new["names"] and new["names"][: len(old["names"])] != old["names"]:
        yield "the names of the classes"
    if any(old[key] and new[key] and old[key] != new[key] for key in ("stored", "timm", "beside")):
        yield "the preprocessing"
    if before.folder and after.folder:
        if not _keeps_tokens(before.folder, after.folder):
            yield "the ids of the tokens"
        ours, theirs = map(sentence_transformers.read_layers, (before.folder, after.folder))
        widths = [output_width(source.model) for source in (before, after)]
        if not sentence_transformers.are_alike(sentence_transformers.widened(ours, *widths), theirs):
            yield "the layers of sentence-transformers"


def _keeps_tokens(old: Path, new: Path) -> bool:
    """Whether each token of the old folder's tokenizer has the same id in the new one's."""
    if tokenizers.has_tokenizer(old) and tokenizers.has_tokenizer(new):
        with Attempt("opening the tokenizers"):
            ours, theirs = (tokenizers.open_tokenizer(folder).get_vocab() for folder in (old, new))
            return bool(ours.items() <= theirs.items())
    return True


def _facts(source: Source) -> dict[str, Any]:
    note = source.stored_notes.get("classifier") or source.stored_notes.get(run_note.NOTE) or {}
    settings = vars(source.model).get("pretrained_cfg", {}) if source.architecture else {}
    is_stated = source.architecture and not source.architecture.inferred
    return {
        "names": note.get("classes") or (class_names(source.model) if is_stated else []),
        "stored": note.get("preprocessing"),
        "timm": [list(settings[key]) for key in ("mean", "std") if key in settings and is_stated],
        "beside": source.has_folder and preprocessing_beside(source.path),
    }
