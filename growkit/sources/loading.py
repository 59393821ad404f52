"""Read a checkpoint into a model that exists, with the state that is stored beside it."""

from pathlib import Path
from typing import Any

from torch import nn

from growkit.apply.copying import copy_with
from growkit.errors import CheckpointError
from growkit.integrations.wrappers import refresh_wrappers
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import History
from growkit.sources.opening import check_layers, restore
from growkit.sources.weights import read_weights
from growkit.store import metadata
from growkit.store.files import PathLike
from growkit.store.metadata import Tensors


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
