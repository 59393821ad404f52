"""Write tensors as one safetensors file, or as shards."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from growkit.store.metadata import EXTRAS_PREFIX, Record, Tensors, encode

INDEX = "model.safetensors.index.json"


def write_file(
    file: Path, state: Tensors, extras: Mapping[str, torch.Tensor], record: Record[dict[str, Any]]
) -> None:
    tensors = state | {EXTRAS_PREFIX + key: tensor for key, tensor in extras.items()}
    save_file(_apart(tensors), file, encode(record))


def write_shards(folder: Path, places: Mapping[str, str], make: Callable[[str], torch.Tensor]) -> None:
    """`places` names the shard of each key. Only one shard's tensors exist at a time."""
    size = 0
    for shard in dict.fromkeys(places.values()):
        tensors = _apart({key: make(key) for key, place in places.items() if place == shard})
        size += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, folder / shard, {"format": "pt"})
        del tensors
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2)
    )


def _apart(tensors: Tensors) -> Tensors:
    """safetensors takes only contiguous tensors that share no memory."""
    seen, apart = set(), {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        apart[key] = tensor.detach().to("cpu", copy=is_view).contiguous()
        seen.add(storage.data_ptr())
    return apart
