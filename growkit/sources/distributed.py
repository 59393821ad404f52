"""Folders of torch.distributed.checkpoint, read and written in one process. Nothing in them is ever run.

A folder reads as one nested dictionary, as a file of `torch.save` does. Its large tensors stay on disk.
"""

import io
import json
import pickle
import warnings
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch

from growkit.errors import CheckpointError, first_line
from growkit.integrations.training_checkpoints import LIGHTNING_REST
from growkit.limits import check_memory
from growkit.sources.pickles import save_pickle, unpickle
from growkit.sources.stored_parts import parts_of
from growkit.trace import lazy
from growkit.trace.lazy import LazyTensor, values_of

METADATA = ".metadata"
# What a pickle has under its key "growkit".
_RECORD = "growkit-record.json"
_PACKAGE = "torch.distributed.checkpoint"
_CLASSES = {
    f"{_PACKAGE}.metadata": "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata "
    "TensorProperties MetadataIndex StorageMeta _MEM_FORMAT_ENCODING",
    f"{_PACKAGE}.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


def _stores(folder: Path) -> list[Path]:
    """The folder, or those inside it: Trainer and accelerate write one for each model and optimizer."""
    return (
        [folder]
        if (folder / METADATA).is_file()
        else sorted(file.parent for file in folder.glob(f"*/{METADATA}"))
    )


def is_index(path: Path) -> bool:
    """Whether the path stands for a distributed checkpoint, as an index does for shards."""
    return path.name == METADATA


def is_checkpoint(folder: Path) -> bool:
    return folder.is_dir() and bool(_stores(folder))


def files_in(folder: Path) -> list[Path]:
    return [file for store in _stores(folder) for file in store.glob("*.distcp")]


class _MetadataReader(pickle.Unpickler):
    """torch reads this file with plain `pickle.load`."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _CLASSES.get(module, "").split() or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib":
            return PurePath
        raise CheckpointError(
            f"the checkpoint's {METADATA} names {module}.{name}, and reading it would run code"
        )


def _item(folder: Path, place: Any) -> Any:
    if Path(place.relative_path).name != place.relative_path or getattr(place, "transform_descriptors", None):
        raise CheckpointError(
            f"{folder} lists {place.relative_path!r:.80}, which is compressed or lies outside it"
        )
    try:
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return unpickle(io.BytesIO(file.read(place.length)))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(
            f"can't read {place.relative_path} in {folder}; it needs the files of every rank "
            f"({first_line(error)})"
        ) from error


def _assembled(
    folder: Path, size: torch.Size, dtype: torch.dtype, chunks: list[tuple[Any, Any]]
) -> torch.Tensor:
    check_memory(size.numel() * dtype.itemsize)
    whole = torch.empty(size, dtype=dtype)
    for chunk, place in chunks:
        whole[tuple(slice(start, start + n) for start, n in zip(chunk.offsets, chunk.sizes, strict=True))] = (
            _item(folder, place)
        )
    return whole


def _read_store(folder: Path) -> dict[str, Any]:
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    metadata = _MetadataReader(io.BytesIO((folder / METADATA).read_bytes())).load()
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    flat = {}
    for key, about in metadata.state_dict_metadata.items():
        if not hasattr(about, "chunks"):
            flat[key] = _item(folder, places[key, None])
            continue
        chunks = [(chunk, places[key, chunk.offsets]) for chunk in about.chunks if chunk.sizes.numel()]
        if sum(chunk.sizes.numel() for chunk, _ in chunks) != about.size.numel():
            raise CheckpointError(f"the shards of {key} in {folder} don't make up the whole tensor")
        make = partial(_assembled, folder, about.size, dtype := about.properties.dtype, chunks)
        is_large = about.size.numel() >= lazy.LARGE
        flat[key] = LazyTensor.of(about.size, dtype, torch.device("cpu"), make) if is_large else make()
    content = unflatten_state_dict(flat, metadata.planner_data or {key: (key,) for key in flat})
    # The format has only text as keys, and no empty dictionaries.
    for part in (part.value for part in parts_of(content) if isinstance(part.value, dict)):
        if isinstance(part.get("param_groups"), list):
            part["state"] = {
                int(key) if key.isdecimal() else key: v for key, v in part.get("state", {}).items()
            }
    return content


def read(folder: Path, record_key: str) -> dict[str, Any]:
    """All that the folder holds.

    Inner folders stand under their names, and growkit's record under `record_key`.
    """
    content = unpickle(folder / LIGHTNING_REST) if (folder / LIGHTNING_REST).is_file() else {}
    for store in _stores(folder):
        content |= _read_store(store) if store == folder else {store.name: _read_store(store)}
    if (folder / _RECORD).is_file():
        content[record_key] = json.loads((folder / _RECORD).read_bytes())
    return content


def write(content: dict[str, Any], record: dict[str, str], folder: Path, like: Path) -> None:
    """Write into a new folder, in the layout of the one that `content` was read from."""
    folder.mkdir()
    rest = unpickle(like / LIGHTNING_REST) if (like / LIGHTNING_REST).is_file() else {}
    if rest:
        save_pickle({key: content[key] for key in rest}, folder / LIGHTNING_REST)
    for store in _stores(like):
        if store == like:
            _write_store({key: value for key, value in content.items() if key not in rest}, folder)
        else:
            _write_store(content[store.name], folder / store.name)
    (folder / _RECORD).write_text(json.dumps(record))


def _write_store(content: dict[str, Any], folder: Path) -> None:
    from torch.distributed import checkpoint

    class Planner(checkpoint.DefaultSavePlanner):
        def transform_object(self, item: Any, value: Any) -> Any:
            return values_of(value) if torch.is_tensor(value) else super().transform_object(item, value)

    class Writer(checkpoint.FileSystemWriter):
        def storage_meta(self) -> None:
            """It would hold the folder's absolute path."""

    # torch keeps all tensors of a file in memory until that is whole.
    writer = Writer(folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint.save(content, storage_writer=writer, planner=Planner(), no_dist=True)
    except checkpoint.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
