"""Write a model as one safetensors file, or as a model folder."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError
from growkit.integrations import timm
from growkit.integrations.transformers import has_config, write_generation_config
from growkit.pipeline.analysis import core_of
from growkit.pipeline.examples import describe_examples
from growkit.pipeline.history import History, history_of
from growkit.pipeline.newness import record_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.sources import layers, pretrained, rebuilding, stock
from growkit.sources.differences import edits_to_grown_parts, same_weights
from growkit.sources.edits import Edits
from growkit.sources.unused import PREFIX
from growkit.sources.weights import read_weights
from growkit.store import metadata, run_note
from growkit.store.files import PathLike, atomic, check_room, is_pickle, is_safetensors
from growkit.store.metadata import Tensors
from growkit.store.writing import write_file
from growkit.trace.lazy import values_of
from growkit.trace.tensors import first_names


def check_target(path: Path) -> None:
    if is_pickle(path):
        raise CheckpointError(f"growkit writes a model as safetensors only; end {path.name} in .safetensors")
    try:
        if is_safetensors(path) and path.exists() and not path.is_file():
            raise CheckpointError(f"{path} is {'a folder' if path.is_dir() else 'not an ordinary file'}")
        if not is_safetensors(path) and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise CheckpointError(
                f"{path} exists, and a model folder is never written over anything; "
                "remove it, or choose another name or one that ends in .safetensors"
            )
    except OSError as error:
        raise CheckpointError(f"can't write {path}: {error.strerror}") from error


def write(
    model: nn.Module,
    path: Path,
    complete: Callable[[Path], None] | None = None,
    *,
    unused: Tensors | None = None,
    labels: dict[str, str] | None = None,
    overwrite: bool = True,
) -> bool:
    """Write a file or a folder, and say if the model's library loads it.

    `complete` adds to a folder before it gets its name. `unused` are stored beside the model's weights, and
    `labels` in a file's metadata.
    """
    check_target(path)
    # A routed model is a network with its routes beside it.
    parts: Any = getattr(type(model), "checkpoint_parts", lambda plain: (plain, {}, {}))
    network, extras, notes = parts(model)
    core = core_of(network)
    # This moves the record of an older folder into the config.
    record_of(core)
    is_plain, unused = not extras, {key: values_of(tensor) for key, tensor in (unused or {}).items()}
    extras = {**extras, **{PREFIX + key: tensor for key, tensor in unused.items()}}
    with atomic(path, overwrite=overwrite) as staged:
        check_room(staged.parent, sum(t.nbytes for t in (*_state(core).values(), *extras.values())), path)
        if is_safetensors(path):
            _write_file(core, staged, extras, notes, labels)
            return False
        staged.mkdir()
        is_native = has_config(core) and is_plain and pretrained.write_pretrained(core, staged, unused)
        if is_native:
            run_note.write_beside(core, staged)
        else:
            shutil.rmtree(staged)
            staged.mkdir()
            # Under this name from_pretrained finds no weights, and so can't build a wrong model.
            _write_file(core, staged / "growkit.safetensors", extras, notes, labels)
            if has_config(core):
                write_generation_config(core, staged)
            elif stock.has_stock_folder(core) and is_plain:
                is_native = stock.make_stock(core, staged / "growkit.safetensors")
        if complete:
            complete(staged)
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
    model: nn.Module,
    file: Path,
    extras: Mapping[str, torch.Tensor],
    notes: dict[str, Any],
    labels: dict[str, str] | None = None,
) -> None:
    """A name is stored only if the written file rebuilds this model by it."""
    state, notes = _state(model), run_note.attached(model) | notes
    dtypes = {
        name: str(buffer.dtype).removeprefix("torch.")
        for name, buffer in model.named_buffers()
        if name not in state and buffer.is_floating_point() and buffer.dtype != torch.float32
    }
    history = history_of(model) or History(suggest_architecture(model))
    if not history.new and (found := record_of(model)):
        history = replace(history, new=found.below(found.path).new, shapes=found.below(found.path).shapes)
    # An older file's examples may have data in them.
    history = replace(history, examples=describe_examples([], history.examples, model))
    if has_config(model):
        history = replace(history, architecture=pretrained.describe(model, history))

    def written(history: History, edits: Edits) -> tuple[metadata.Record[History], Tensors]:
        record = metadata.Record(
            history.to_dict(), type(model).__name__, dtypes, notes, edits.encode(), layers.signatures(model)
        )
        write_file(file, state, extras, record, labels or {})
        found = read_weights(file, as_safetensors=True)
        stored, tensors = (
            metadata.decode(found.metadata, file, History.from_dict),
            metadata.split_extras(found.tensors)[0],
        )
        if stored is None or not same_weights(state, tensors):
            raise CheckpointError("the file does not read back as it was written; the disk may be failing")
        return stored, tensors

    if history.architecture is not None:
        with Attempt("rebuilding the model by its name"), timm.without_origin(model):
            edits = rebuilding.edits_of(model, history, state)
            rebuilding.check(model, *written(history, edits), is_known=history.confirmed)
            return
    written(
        replace(history, architecture=None),
        edits_to_grown_parts(model, [plan.change for plan in history.plans]),
    )


def _state(model: nn.Module) -> Tensors:
    """The state_dict, with a tied tensor under its first name only."""
    state, first = model.state_dict(), first_names(model)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise CheckpointError(
                f"{key} in the state_dict is not a dense tensor, and safetensors can't store it"
            )
    return {key: t for key, t in state.items() if first.get(key, key) == key or first[key] not in state}
