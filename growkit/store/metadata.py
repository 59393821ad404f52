"""growkit's entry in the metadata of a safetensors file. docs/formats.md describes it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from growkit.errors import CheckpointError, first_line
from growkit.limits import MAX_METADATA_BYTES, MAX_STEPS

VERSION = 3
EXTRAS_PREFIX = "growkit.extra/"
_OPTIONAL = ("edits", "layers")

Tensors = dict[str, torch.Tensor]
# Every field but those of `Record` itself, as whoever knows the kinds of step has read them.
History = TypeVar("History")


@dataclass(frozen=True)
class Record(Generic[History]):
    history: History
    # For messages only: a class is never imported on a file's word.
    class_name: str = ""
    # The dtypes of buffers that are not stored, where they are not float32.
    buffer_dtypes: dict[str, str] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    # What was done to the model besides growth.
    edits: dict[str, Any] = field(default_factory=dict)
    # By path, what the weights don't show of each layer. A model that the user gives is checked against it.
    layers: dict[str, str] = field(default_factory=dict)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _check_size(text: str, steps: int, what: str) -> None:
    if len(text) > MAX_METADATA_BYTES:
        raise CheckpointError(
            f"{what} has {len(text):,} bytes of metadata; the limit is {MAX_METADATA_BYTES:,}"
        )
    if steps > MAX_STEPS:
        raise CheckpointError(f"{what} has {steps:,} growth steps; the limit is {MAX_STEPS:,}")


def encode(record: Record[dict[str, Any]]) -> dict[str, str]:
    fields = {"class": record.class_name, "buffer_dtypes": record.buffer_dtypes, "notes": record.notes}
    fields |= {key: value for key in _OPTIONAL if (value := getattr(record, key))}
    text = json.dumps({**record.history, **fields}, separators=(",", ":"))
    _check_size(text, len(record.history["steps"]), "this model")
    return {"format": "pt", "growkit": text, "growkit.version": str(VERSION), "growkit.sha256": _digest(text)}


def decode(
    metadata: dict[str, str], path: Path, read_history: Callable[[dict[str, Any]], History]
) -> Record[History] | None:
    """None for a file that growkit did not write."""
    if not any(key.startswith("growkit") for key in metadata):
        return None
    version, text = metadata.get("growkit.version", ""), metadata.get("growkit", "")
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this growkit reads up to {VERSION}; upgrade growkit"
        )
    _check_size(text, 0, str(path))
    try:
        if version not in map(str, range(1, VERSION + 1)) or metadata.get("growkit.sha256") != _digest(text):
            raise ValueError("its version or checksum is wrong")
        data = json.loads(text)
        _check_size(text, len(data["steps"]), str(path))
        own = str(data.pop("class")), dict(data.pop("buffer_dtypes")), dict(data.pop("notes"))
        data.setdefault("layers", data.pop("weightless", {}))  # Its name in version 2.
        edits, layers = (dict(data.pop(key, {})) for key in _OPTIONAL)
        return Record(read_history(data), *own, edits, layers)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"the growkit metadata of {path} is damaged ({first_line(error)}); "
            "get the file again from where it came"
        ) from error


def split_extras(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The model's own tensors, and those stored beside them."""
    own = {key: tensor for key, tensor in tensors.items() if not key.startswith(EXTRAS_PREFIX)}
    # The originals are views of the file, which the next checkpoint may replace.
    return own, {key.removeprefix(EXTRAS_PREFIX): t.clone() for key, t in tensors.items() if key not in own}
