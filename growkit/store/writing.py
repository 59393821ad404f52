"""Write tensors as one safetensors file, or as shards."""

import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import deserialize
from safetensors.torch import save, save_file

from growkit.errors import CheckpointError
from growkit.progress import announce
from growkit.store.metadata import EXTRAS_PREFIX, Record, Tensors, encode
from growkit.store.stored_tensors import StoredTensor, bytes_of, checksum, tensors_in

SINGLE_FILE = "model.safetensors"
INDEX = f"{SINGLE_FILE}.index.json"


def write_file(
    file: Path,
    state: Tensors,
    extras: Mapping[str, torch.Tensor],
    record: Record[dict[str, Any]],
    labels: dict[str, str],
) -> None:
    tensors = state | {EXTRAS_PREFIX + key: tensor for key, tensor in extras.items()}
    save_file(_apart(tensors), file, labels | encode(record))


def write_shards(
    folder: Path,
    places: Mapping[str, str],
    outlines: Tensors,
    make: Callable[[str], torch.Tensor | StoredTensor],
) -> dict[str, int]:
    """Write each key into the shard that `places` names, and return the checksums of what was to be written.

    `outlines` have the shapes and dtypes of what `make` gives. safetensors would want a whole shard in
    memory; here one tensor is written while the next is made.
    """
    sizes, sums = {key: outlines[key].numel() * outlines[key].itemsize for key in places}, {}

    def append(file: BinaryIO, key: str, values: torch.Tensor | StoredTensor) -> None:
        if isinstance(values, StoredTensor):
            values.append_to(file)
            values = values()
        else:
            file.write(bytes_of(values).data)
        sums[key] = checksum(values)

    with ExitStack() as stack, ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as syncer:
        # torch's threads wait for each other, so the writer needs a core of its own.
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(threads - 1, 1))
        synced, shards, done, total = [], dict.fromkeys(places.values()), 0, sum(sizes.values())
        for shard in shards:
            # With the widest dtypes first, each tensor is aligned.
            keys = sorted(
                (key for key in places if places[key] == shard), key=lambda k: -outlines[k].itemsize
            )
            file = stack.enter_context((folder / shard).open("wb"))
            written: Future[Any] = writer.submit(file.write, _header({key: outlines[key] for key in keys}))
            for key in keys:
                announce("Writing, in MB", done // 10**6, math.ceil(total / 10**6))
                values, done = make(key), done + sizes[key]
                written.result()
                written = writer.submit(append, file, key, values)
            written.result()
            file.flush()
            synced.append(syncer.submit(os.fsync, file.fileno()))
        for each in synced:
            each.result()
    if list(shards) != [SINGLE_FILE]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return sums


def check_shards(folder: Path, places: Mapping[str, str], sums: Mapping[str, int]) -> None:
    """Refuse shards that don't read back with the checksums that `write_shards` gave."""
    announce("Reading back")
    stored = {shard: tensors_in(folder / shard) for shard in set(places.values())}
    for key, shard in places.items():
        if key not in stored[shard] or checksum(stored[shard][key]()) != sums[key]:
            raise CheckpointError(f"{key} does not read back as it was written; the disk may be failing")


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(deserialize(save({"empty": torch.empty(0, dtype=dtype)}))[0][1]["dtype"])


def _header(tensors: Tensors) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.itemsize
        entries[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _apart(tensors: Tensors) -> Tensors:
    """safetensors takes only contiguous tensors that share no memory."""
    seen, apart = set(), {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        apart[key] = tensor.detach().to("cpu", copy=is_view).contiguous()
        seen.add(storage.data_ptr())
    return apart
