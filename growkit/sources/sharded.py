"""Sharded transformers folders, read and written tensor by tensor."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from growkit.errors import Attempt, CheckpointError
from growkit.integrations.transformers import (
    class_and_config,
    fits_config,
    offline,
    quietly,
    write_generation_config,
)
from growkit.limits import check_memory
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import write_sidecar
from growkit.sources.architectures import within
from growkit.sources.pretrained import describe, read_generation_config
from growkit.sources.weights import read_json, shards_of
from growkit.store.files import atomic, find, is_safetensors
from growkit.store.writing import INDEX, write_shards
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.tensors import first_names, named_tensors, swap_tensors


class NeedsMemory(Exception):
    """Says why these shards can't be handled one at a time."""


def _read(shard: Path, key: str) -> torch.Tensor:
    """A view of the file, whose pages leave memory with it."""
    with safe_open(shard, "pt") as file:
        return file.get_tensor(key)


def _places(index: Path) -> dict[str, Path]:
    places: dict[str, Path] = {}
    for shard in shards_of(index):
        try:
            with safe_open(shard, "pt") as file:
                places |= dict.fromkeys(file.keys(), shard)
        except (OSError, SafetensorError) as error:
            raise NeedsMemory(f"{shard.name} can't be opened") from error
    return places


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def open_lazily(index: Path) -> Any:
    """The model of the folder's config, with lazy tensors for its weight matrices."""
    places, settings = _places(index), read_json(find(index.parent, "config.json") or index)
    hook = nn.modules.module.register_module_parameter_registration_hook
    on_disk = {key: _read(shard, key).to("meta") for key, shard in places.items()}
    with quietly(), offline(), Attempt("building the model without its weights") as attempt:
        kind, config = class_and_config(settings, index.parent)
        with within(on_disk), hook(_without_memory), torch.random.fork_rng([]):
            model = kind(config).eval()
    if attempt.error:
        raise NeedsMemory(f"the model can't be built without its weights ({attempt.error})")
    first, own = first_names(model), named_tensors(model)
    if places.keys() != {first[key] for key in model.state_dict()}:
        raise NeedsMemory("their keys are not the model's own")
    tensors = {}
    for key, shard in places.items():
        stored = _read(shard, key)
        if stored.shape != own[key].shape or stored.is_floating_point() != own[key].is_floating_point():
            raise NeedsMemory(f"{key} does not fit the config")
        is_large = own[key].is_meta and stored.ndim > 1
        make = partial(_read, shard, key)
        tensors[key] = (
            LazyTensor.of(stored.shape, stored.dtype, stored.device, make) if is_large else stored.clone()
        )
    swap_tensors(model, tensors)
    read_generation_config(model, index.parent, settings)
    History(describe(model, History()), confirmed=True).attach(model)
    return model


def _shards_like(places: dict[str, str], tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """The same shards for the same keys; with new blocks, further shards of the same size."""
    if places.keys() == tensors.keys():
        return places
    sizes = {key: tensor.numel() * tensor.itemsize for key, tensor in tensors.items()}
    limit = sum(size for key, size in sizes.items() if key in places) / len(set(places.values()))
    shards: list[list[str]] = [[]]
    for key, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > limit:
            shards.append([])
        shards[-1].append(key)
    return {
        key: f"model-{n:05}-of-{len(shards):05}.safetensors"
        for n, keys in enumerate(shards, 1)
        for key in keys
    }


def write_lazily(
    model: Any,
    source: Path,
    target: Path,
    confirm: Callable[[nn.Module], None],
    complete: Callable[[Path], None],
) -> None:
    """Write shards like those of the index `source`. `confirm` gets the model as rebuilt from them."""
    if is_safetensors(target) or not fits_config(model):
        raise NeedsMemory("the result is not an ordinary transformers folder")
    tensors, first = named_tensors(model), first_names(model)
    stored = {first[key]: tensors[first[key]] for key in model.state_dict()}
    places = _shards_like({key: shard.name for key, shard in _places(source).items()}, stored)
    sizes = [tensor.numel() * tensor.itemsize for tensor in stored.values()]
    check_memory(3 * max(sizes))
    with atomic(target) as folder:
        folder.mkdir()
        if sum(sizes) > (free := psutil.disk_usage(str(folder)).free):
            raise CheckpointError(
                f"{target} would take {sum(sizes) / 1e9:,.1f} GB, and the disk has {free / 1e9:.1f} GB; "
                "make room, or choose another disk with -o"
            )
        write_shards(folder, places, tensors, lambda key: values_of(tensors[key]))
        config = copy.deepcopy(model.config)
        config.dtype = max(tensors.values(), key=lambda tensor: tensor.numel()).dtype
        config.save_pretrained(folder)
        write_generation_config(model, folder)
        write_sidecar(folder, (history_of(model) or History()).new)
        complete(folder)
        confirm(open_lazily(folder / INDEX))
