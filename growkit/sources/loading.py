"""Bring a model that exists to the size and the weights of a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from growkit.apply.copying import copy_with
from growkit.apply.step_limit import watch_optimizers
from growkit.errors import CheckpointError, some
from growkit.integrations.wrappers import refresh_wrappers
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import Architecture, History, history_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.sources import layers
from growkit.sources.edits import Edits, apply_early, apply_late
from growkit.sources.examples import example_for, examples_before
from growkit.sources.replay import assign, fitted, refusing_misfits, replay
from growkit.sources.weights import read_weights
from growkit.steps import Plan
from growkit.store import metadata
from growkit.store.files import PathLike
from growkit.store.metadata import Tensors
from growkit.verify.reference import widen_example


def _read(path: PathLike) -> tuple[metadata.Record[History], Tensors, Tensors]:
    weights = read_weights(Path(path))
    record = metadata.decode(weights.metadata, Path(path), History.from_dict)
    if record is None:
        raise CheckpointError(f"{path} was not written by growkit; load it as you did before")
    return record, *metadata.split_extras(weights.tensors)


def read_extras(path: PathLike) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and notes that `write_checkpoint` stored beside the model."""
    record, _, extras = _read(path)
    return extras, record.notes


def load_into(model: nn.Module, path: PathLike) -> tuple[Tensors, dict[str, Any]]:
    """Grow and fill the model itself. Parameters that grow become new objects; a refusal changes nothing."""
    record, tensors, extras = _read(path)
    core = core_of(model)
    restore(trial := copy_with(core, {}), record, tensors, None)
    check_layers(trial, record, path)
    restore(core, record, tensors, None)
    refresh_wrappers(model)
    return extras, record.notes


def check_layers(model: nn.Module, record: metadata.Record[History], path: PathLike) -> None:
    """Refuse a model of the user's that has other layers than the file's, unless those were a guess."""
    is_inferred = record.history.architecture and record.history.architecture.inferred
    if not is_inferred and (other := layers.other_signatures(model, record.layers)):
        raise CheckpointError(f"the model is not the one that {path} was saved from: {some(other, 3)}")


def restore(
    model: nn.Module, record: metadata.Record[History], tensors: Tensors, built_as: Architecture | None
) -> None:
    """Bring a model, in place, to the stored size and weights. It may have made the first steps already."""
    own, stored = history_of(model) or History(), record.history
    done = len(own.plans) if record.class_name else 0
    if own.plans[:done] != stored.plans[:done]:
        raise CheckpointError(
            "the model has grown in another way than the file; build it at its original size"
        )
    plans, size = stored.plans[done:], sum(tensor.numel() for tensor in tensors.values())
    guess = stored.architecture if stored.architecture and stored.architecture.inferred else None
    is_corrected = guess and str(built_as) != str(guess)
    architecture = built_as or own.architecture
    if architecture is None and not own.plans:
        architecture = suggest_architecture(model) or (None if is_corrected else stored.architecture)
    with refusing_misfits("edit"):
        edits = Edits.model_validate(record.edits)
        for head in guess.unknown if guess and built_as is None else ():
            edits.layers.pop(head, None)  # The user's own is the true one.
        apply_early(model, Edits() if done else edits, size)
    if is_corrected and not done:
        edits.settings = {}  # They are named for another class.
        plans = _replanned(model, stored, size)
    else:
        replay(model, plans, size, edits)
    with refusing_misfits("edit"):
        apply_late(model, edits, tensors, size)
    assign(model, fitted(model, tensors), record.buffer_dtypes)
    if plans:
        watch_optimizers()  # A state that was saved just after the growth may be loaded next.
    confirmed = built_as is not None or own.confirmed
    history = replace(
        stored if record.class_name else own, examples=stored.examples or own.examples, report=None
    )
    replace(history, architecture=architecture, confirmed=confirmed, plans=(*own.plans, *plans)).attach(model)


def _replanned(model: nn.Module, history: History, stored: int) -> tuple[Plan, ...]:
    """Resize a model that is not the one which the file was taken for, and return the plans that did it.

    Each class keeps its sizes under other attribute names, so the plans are made again. They have to move
    the stored tensors just as before.
    """
    example = next(iter(examples_before(history, model, history.plans)), None) or example_for(model)
    plans = []
    for plan in history.plans:
        planned = plan.replanned(model, example)
        if any(planned.change.tensors.get(key) != plan.change.tensors.get(key) for key in model.state_dict()):
            raise CheckpointError(
                f"the file was grown as {history.architecture}, and {type(model).__name__} would have "
                "grown differently; grow the original file again with --model"
            )
        replay(model, [planned], stored)
        example = widen_example(example, planned.change)
        plans.append(planned)
    return tuple(plans)
