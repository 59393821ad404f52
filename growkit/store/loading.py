"""`load`, and its forms for state that is stored beside a model."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from growkit.analysis import core_of
from growkit.apply.modules import copy_with, refresh_wrappers
from growkit.errors import CheckpointError
from growkit.store import metadata
from growkit.store.files import PathLike
from growkit.store.sources import open_source, restore
from growkit.store.weights import Tensors, read_weights


def load(path: PathLike, model: nn.Module | str | None = None) -> nn.Module:
    """Return the model in a file, a folder or on the hub: in eval mode, with the stored dtypes.

    Args:
        path: What `save` or `growkit expand` wrote, or any checkpoint that `growkit expand` takes.
        model: Needed for your own class: an instance built at its original size, which is left as it is.
            A name, as for `--model`, works too.

    Raises:
        GrowkitError: The file can't be read, or does not fit the model in every key and shape.
    """
    source = open_source(path, model)
    if source.is_partial:
        warnings.warn(source.notes[-1], stacklevel=2)
    if "routed" in source.stored_notes:
        from growkit.sparse.routed_model import RoutedModel

        return RoutedModel.restore(source.model, source.extras, source.stored_notes)
    return source.model


def _read(path: PathLike) -> tuple[metadata.Record, Tensors, Tensors]:
    weights = read_weights(Path(path))
    record = metadata.decode(weights, Path(path))
    if record is None:
        raise CheckpointError(f"{path} was not written by growkit")
    return record, *metadata.split_extras(weights.tensors)


def read_extras(path: PathLike) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and notes that `write_checkpoint` stored beside the model."""
    record, _, extras = _read(path)
    return extras, record.notes


def load_into(model: nn.Module, path: PathLike) -> tuple[Tensors, dict[str, Any]]:
    """Grow and fill the model itself. Parameters that grow become new objects; a refusal changes nothing."""
    record, tensors, extras = _read(path)
    core = core_of(model)
    restore(copy_with(core, {}), record, tensors, None)
    restore(core, record, tensors, None)
    refresh_wrappers(model)
    return extras, record.notes
