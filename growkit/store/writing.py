"""Write tensors as one safetensors file, or as shards."""

import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import deserialize
from safetensors.torch import save, save_file

from growkit.progress import announce
from growkit.store.metadata import EXTRAS_PREFIX, Record, Tensors, encode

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
    folder: Path, places: Mapping[str, str], outlines: Tensors, make: Callable[[str], torch.Tensor]
) -> None:
    """`places` names the shard of each key, and `outlines` have the shapes and dtypes of what `make` gives.

    safetensors would want a whole shard in memory. Here one tensor is written while the next is made.
    """
    with ExitStack() as stack, ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as syncer:
        # torch's threads wait for each other, so the writer needs a core of its own.
        stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(threads - 1, 1))
        synced, shards = [], dict.fromkeys(places.values())
        for done, shard in enumerate(shards):
            announce("Writing shards", done, len(shards))
            # With the widest dtypes first, each tensor is aligned.
            keys = sorted(
                (key for key in places if places[key] == shard), key=lambda k: -outlines[k].itemsize
            )
            file = stack.enter_context((folder / shard).open("wb"))
            written = writer.submit(file.write, _header({key: outlines[key] for key in keys}))
            for key in keys:
                values = make(key).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                written.result()
                written = writer.submit(file.write, values.data)
            written.result()
            file.flush()
            synced.append(syncer.submit(os.fsync, file.fileno()))
        for each in synced:
            each.result()
    size = sum(outlines[key].numel() * outlines[key].itemsize for key in places)
    if list(shards) != [SINGLE_FILE]:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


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
