"""Write tensors as one safetensors file, or as shards."""

import json
import math
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import deserialize
from safetensors.torch import save, save_file

from growkit.errors import CheckpointError
from growkit.progress import announce
from growkit.store.files import flush_to_disk
from growkit.store.metadata import EXTRAS_PREFIX, Record, Tensors, encode
from growkit.store.stored_tensors import StoredTensor, bytes_of, checksum, tensors_in

SINGLE_FILE = "model.safetensors"
INDEX = f"{SINGLE_FILE}.index.json"
# Filling the page cache keeps a core busy, long before a fast disk is.
_WRITERS = 2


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
    memory; here tensors are written while the next is made.
    """
    sizes, sums = {key: outlines[key].numel() * outlines[key].itemsize for key in places}, {}
    shards, starts = list(dict.fromkeys(places.values())), dict[str, int]()
    for shard in shards:
        starts |= _begin(folder / shard, {key: outlines[key] for key in places if places[key] == shard})

    def write(key: str, values: torch.Tensor | StoredTensor) -> None:
        with (folder / places[key]).open("r+b") as file:
            file.seek(starts[key])
            if isinstance(values, StoredTensor):
                values.append_to(file)
                values = values()
            else:
                file.write(bytes_of(values).data)
        sums[key] = checksum(values)

    with ExitStack() as stack, ThreadPoolExecutor(_WRITERS) as writers, ThreadPoolExecutor(1) as syncer:
        # torch's threads wait for each other, so the writers need cores of their own.
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(threads - _WRITERS, 1))
        synced, done, total, room = [], 0, sum(sizes.values()), max(sizes.values())
        # A file takes one write at a time, so neighbouring shards take turns.
        for group in numpy.array_split(shards, max(len(shards) // _WRITERS, 1)):
            pending: deque[tuple[int, Future[None]]] = deque()
            for key in sorted((key for key in starts if places[key] in group), key=starts.__getitem__):
                announce("Writing, in MB", done // 10**6, math.ceil(total / 10**6))
                while len(pending) > 1 and sum(size for size, _ in pending) > room:
                    pending.popleft()[1].result()
                pending.append((sizes[key], writers.submit(write, key, make(key))))
                done += sizes[key]
            for _, written in pending:
                written.result()
            synced += [syncer.submit(flush_to_disk, folder / shard) for shard in group]
        for each in synced:
            each.result()
    if shards != [SINGLE_FILE]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return sums


def check_shards(folder: Path, places: Mapping[str, str], sums: Mapping[str, int]) -> None:
    """Refuse shards that don't read back with the checksums that `write_shards` gave."""
    announce("Reading back")
    stored = {shard: tensors_in(folder / shard) for shard in set(places.values())}

    def is_whole(key: str) -> bool:
        return key in stored[places[key]] and checksum(stored[places[key]][key]()) == sums[key]

    with ThreadPoolExecutor(_WRITERS) as readers:
        for key, passes in zip(places, readers.map(is_whole, places), strict=True):
            if not passes:
                raise CheckpointError(f"{key} does not read back as it was written; the disk may be failing")


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(deserialize(save({"empty": torch.empty(0, dtype=dtype)}))[0][1]["dtype"])


def _begin(path: Path, tensors: Tensors) -> dict[str, int]:
    """Write a safetensors header for these tensors, and return where each one's bytes go."""
    entries, end = dict[str, Any](), 0
    # With the widest dtypes first, each tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.numel() * tensor.itemsize
        entries[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    length = path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {key: length + entry["data_offsets"][0] for key, entry in entries.items()}


def _apart(tensors: Tensors) -> Tensors:
    """safetensors takes only contiguous tensors that share no memory."""
    seen, apart = set(), {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        apart[key] = tensor.detach().to("cpu", copy=is_view).contiguous()
        seen.add(storage.data_ptr())
    return apart
