"""Write a model as one safetensors file, or as a model folder."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, GrowkitError
from growkit.integrations.transformers import has_config
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import Architecture, History, history_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.sources import pretrained
from growkit.sources.architectures import build
from growkit.sources.examples import example_for
from growkit.sources.opening import restore
from growkit.store import metadata
from growkit.store.files import PICKLE_SUFFIXES, PathLike, atomic
from growkit.store.metadata import Tensors
from growkit.store.writing import write_file
from growkit.trace.restore import restoring
from growkit.trace.tensors import first_names
from growkit.verify.difference import difference
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import run


def check_target(path: Path) -> None:
    if path.suffix in PICKLE_SUFFIXES:
        raise CheckpointError(f"growkit writes safetensors only; end {path.name} in .safetensors")
    try:
        if path.suffix == ".safetensors" and path.is_dir():
            raise CheckpointError(f"{path} is a folder")
        if path.suffix != ".safetensors" and path.exists() and (path.is_file() or any(path.iterdir())):
            raise CheckpointError(
                f"{path} exists, and a model folder is never written over anything; "
                "remove it, or choose another name or one that ends in .safetensors"
            )
    except OSError as error:
        raise CheckpointError(f"can't write {path}: {error.strerror}") from error


def write(model: nn.Module, path: Path, companions: Path | None = None) -> bool:
    """Say if stock transformers loads the result. `companions` is a folder with a tokenizer to copy."""
    check_target(path)
    # A routed model is a network with its routes beside it.
    parts: Any = getattr(type(model), "checkpoint_parts", lambda plain: (plain, {}, {}))
    network, extras, notes = parts(model)
    core = core_of(network)
    if path.suffix == ".safetensors":
        write_checkpoint(core, path, extras, notes)
        return False
    with atomic(path) as folder:
        folder.mkdir()
        is_native = has_config(core) and not extras and pretrained.write_pretrained(core, folder)
        if not is_native:
            shutil.rmtree(folder)
            folder.mkdir()
            # Under this name from_pretrained finds no weights, and so can't build a wrong model.
            _write_file(core, folder / "growkit.safetensors", extras, notes)
        if companions and has_config(core):
            pretrained.copy_companions(companions, folder)
    return is_native


def write_checkpoint(
    model: nn.Module,
    path: PathLike,
    extras: Mapping[str, torch.Tensor] | None = None,
    notes: dict[str, Any] | None = None,
) -> None:
    """One file with the model, and beside it further tensors and JSON notes, which `load` passes over."""
    with atomic(path) as file:
        _write_file(core_of(model), file, extras or {}, notes or {})


def _write_file(
    model: nn.Module, file: Path, extras: Mapping[str, torch.Tensor], notes: dict[str, Any]
) -> None:
    state = _state(model)
    dtypes = {
        name: str(buffer.dtype).removeprefix("torch.")
        for name, buffer in model.named_buffers()
        if name not in state and buffer.is_floating_point() and buffer.dtype != torch.float32
    }
    history = history_of(model) or History(suggest_architecture(model))
    record = metadata.Record(history, type(model).__name__, dtypes, notes)
    history = replace(history, architecture=_checked_architecture(model, record, state))
    write_file(file, state, extras, metadata.Record(history.to_dict(), record.class_name, dtypes, notes))


def _state(model: nn.Module) -> Tensors:
    """The state_dict, with a tied tensor under its first name only."""
    state, first = model.state_dict(), first_names(model)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise CheckpointError(
                f"{key} in the state_dict is not a dense tensor, and safetensors can't store it"
            )
    return {key: t for key, t in state.items() if first.get(key, key) == key or first[key] not in state}


def _checked_architecture(
    model: nn.Module, record: metadata.Record[History], state: Tensors
) -> Architecture | None:
    """A name is stored only if it rebuilds this model: a class and its shapes don't show strides or hooks."""
    history = record.history
    architecture = pretrained.describe(model, history) if has_config(model) else history.architecture
    if architecture is None or history.confirmed:
        return architecture
    try:
        rebuilt = build(architecture)
        restore(
            rebuilt, replace(record, history=replace(history, architecture=architecture)), state, architecture
        )
        example, device = example_for(rebuilt), next(model.parameters()).device
        with restoring(model):
            ours = run(model, promote(model, example.map(lambda tensor: tensor.to(device))))
        theirs = run(rebuilt, promote(rebuilt, example))
    except (GrowkitError, RuntimeError, ValueError, TypeError, AssertionError):
        return None
    return architecture if difference(ours, theirs) <= TOLERANCES[torch.float32] else None
