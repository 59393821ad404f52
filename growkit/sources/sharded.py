"""transformers folders, read and written tensor by tensor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from growkit.errors import Attempt, CheckpointError, refusing
from growkit.integrations.targets import without_weights
from growkit.integrations.transformers import fits_config, offline, quietly, write_generation_config
from growkit.integrations.transformers_folders import ADAPTER_CONFIG, finish_config, folder_class, is_expected
from growkit.integrations.transformers_layout import layout_like
from growkit.limits import check_memory
from growkit.pipeline.history import History
from growkit.pipeline.new_entries import read_sidecar
from growkit.sources.architectures import within
from growkit.sources.locating import files_of, locate, settings_beside
from growkit.sources.pretrained import Pretrained, describe, main_dtype, read_generation_config
from growkit.sources.unused import find_unused
from growkit.sources.weights import check_growable
from growkit.store import run_note
from growkit.store.files import atomic, check_room, find, is_safetensors
from growkit.store.metadata import Tensors
from growkit.store.stored_tensors import StoredTensor, tensors_in
from growkit.store.writing import SINGLE_FILE, check_shards, write_shards
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.lazy_stack import cut, joined
from growkit.trace.tensors import first_names, named_tensors, swap_tensors

# A single file below this size is grown in memory, which is then quicker.
STREAMED_BYTES = 2**27
_SHARD_BYTES = 5 * 10**9
_CPU = torch.device("cpu")


class NeedsMemory(Exception):
    """Says why these shards can't be handled one at a time."""


def is_worth_streaming(weights: Path) -> bool:
    if is_safetensors(weights):
        return weights.is_file() and weights.stat().st_size >= STREAMED_BYTES
    return ".safetensors.index." in weights.name


def _places(weights: Path) -> dict[str, StoredTensor]:
    """Find each key's tensor. `weights` is an index of shards, or the only file."""
    places: dict[str, StoredTensor] = {}
    for shard in files_of(weights):
        try:
            with safe_open(shard, "pt") as file:
                if "growkit" in (file.metadata() or {}):
                    raise NeedsMemory("they are in growkit's format")
            places |= tensors_in(shard)
        except (OSError, SafetensorError) as error:
            raise NeedsMemory(f"{shard.name} can't be opened") from error
    return places


def open_lazily(weights: Path, trust_remote_code: bool | None = None) -> Pretrained:
    """Build the model of the folder's config, with lazy tensors for its weight matrices."""
    places, settings, folder = _places(weights), settings_beside(weights), weights.parent
    if find(folder, ADAPTER_CONFIG):
        raise NeedsMemory("an adapter has to be merged into them")
    on_disk = {key: torch.empty(at.shape, dtype=at.dtype, device="meta") for key, at in places.items()}
    check_growable(on_disk, weights)
    with quietly(), refusing(CheckpointError, f"transformers can't load {folder}"), torch.random.fork_rng([]):
        kind, config = folder_class(settings, folder, places.keys(), trust_remote_code)
        attempt = Attempt("building the model without its weights")
        with attempt, offline(), within(on_disk), without_weights():
            model = kind(config).eval()
    if attempt.error:
        raise NeedsMemory(f"the model can't be built without its weights ({attempt.error})")
    first, own = first_names(model), named_tensors(model)
    state = {key: own[first[key]] for key in model.state_dict()}
    layout = layout_like(model, state, places.keys())
    needed = {part: shape for key in state if first[key] == key for part, shape in layout[key].items()}
    if not places.keys() >= needed.keys():
        raise NeedsMemory("their keys are not the model's own")
    if tied := [part for key in state if first[key] != key for part in layout[key] if part in places]:
        raise NeedsMemory(f"{tied[0]} is stored beside the tensor that it is tied to")
    tensors, owners = {}, {part: tensor for key, tensor in state.items() for part in layout[key]}
    for key, stored in on_disk.items():
        floats = stored.is_floating_point()
        if key in needed and (stored.shape != needed[key] or floats != owners[key].is_floating_point()):
            raise NeedsMemory(f"{key} does not fit the config")
        make = places[key]
        is_large = stored.ndim > 1 and (key not in needed or owners[key].is_meta)
        tensors[key] = LazyTensor.of(stored.shape, stored.dtype, _CPU, make) if is_large else make().clone()
    others = [key for key in places if key not in needed and not is_expected(model, key)]
    unused = find_unused(model, tensors, others, folder)
    parts = {key: [tensors[part] for part in layout[key]] for key in state if first[key] == key}
    swap_tensors(model, {key: joined(each, state[key].shape) for key, each in parts.items()})
    for parameter in model.parameters():
        if isinstance(parameter, LazyTensor):
            parameter.products = {}
    read_generation_config(model, folder, settings)
    History(describe(model, History()), confirmed=True, new=read_sidecar(folder)).attach(model)
    return Pretrained(model, unused, [])


def _shards_like(old: dict[str, Path], tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """The same shards for the same keys; with new blocks or experts, further shards of the same size."""
    if old.keys() == tensors.keys() and all(shard.name.startswith("model-") for shard in old.values()):
        return {key: shard.name for key, shard in old.items()}
    sizes, files = (
        {key: tensor.numel() * tensor.itemsize for key, tensor in tensors.items()},
        set(old.values()),
    )
    total = max(sum(sizes.get(key, 0) for key in old), sum(file.stat().st_size for file in files))
    limit = total / len(files) if len(files) > 1 else _SHARD_BYTES
    shards: list[list[str]] = [[]]
    for key, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > limit:
            shards.append([])
        shards[-1].append(key)
    return {
        key: f"model-{n:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
        for n, keys in enumerate(shards, 1)
        for key in keys
    }


def _source_of(tensor: torch.Tensor) -> torch.Tensor | StoredTensor:
    """Return where an unchanged tensor is stored, or else its values."""
    make = tensor.make if isinstance(tensor, LazyTensor) else None
    is_unchanged = isinstance(make, StoredTensor) and make.size == tensor.numel() * tensor.itemsize
    return make if isinstance(make, StoredTensor) and is_unchanged else values_of(tensor)


def write_lazily(
    model: Any,
    unused: Tensors,
    source: Path,
    target: Path,
    confirm: Callable[[nn.Module], None],
    complete: Callable[[Path], None],
) -> None:
    """Write files like those of `source`. `confirm` gets the model as rebuilt from them."""
    if is_safetensors(target) or not fits_config(model):
        raise NeedsMemory("the result is not an ordinary transformers folder")
    tensors, first = named_tensors(model), first_names(model)
    state, old = {first[key]: tensors[first[key]] for key in model.state_dict()}, _places(source)
    stored = {
        name: part
        for key, shapes in layout_like(model, state, old.keys()).items()
        for name, part in zip(shapes, cut(state[key], list(shapes.values())), strict=True)
    } | unused
    places = _shards_like({key: place.file for key, place in old.items()}, stored)
    sizes = [tensor.numel() * tensor.itemsize for tensor in stored.values()]
    check_memory(3 * max(sizes))
    with atomic(target) as folder:
        folder.mkdir()
        check_room(folder, sum(sizes), target)
        sums = write_shards(folder, places, stored, lambda key: _source_of(stored[key]))
        with quietly():
            model.config.save_pretrained(folder)
        finish_config(model, folder, main_dtype(model.parameters()))
        write_generation_config(model, folder)
        run_note.write_beside(model, folder)
        complete(folder)
        check_shards(folder, places, sums)
        # Only code that the user has trusted is in the folder.
        confirm(open_lazily(locate(folder), trust_remote_code=True).model)
