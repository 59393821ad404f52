"""Widen a sharded transformers checkpoint tensor by tensor, holding one shard at a time.

Whatever doesn't fit this way (keys that transformers renames, growth that the config can't state, a failed
verification) gives None, and is left to the ordinary way in memory.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from growkit.apply.modules import install
from growkit.apply.tensors import grow_tensor, grow_tensors
from growkit.errors import CheckpointError, GrowkitError, RequestError
from growkit.growth import changes, count_parameters, first_plan
from growkit.plan.request import Request
from growkit.plan.steps import TensorGrowth, Widen
from growkit.store import pretrained
from growkit.store.examples import example_for
from growkit.store.files import atomic
from growkit.store.weights import read_json, shards_of
from growkit.summary import Report
from growkit.trace import deferred
from growkit.trace.borrow import borrowed, first_names, named_tensors, swap_tensors
from growkit.trace.deferred import Deferred, values_of
from growkit.trace.example import Example
from growkit.trace.recorder import trace_model
from growkit.verify import difference, old_outputs, run, tolerance, widen_example

INDEX = "model.safetensors.index.json"


class Sharded(NamedTuple):
    # In float32, with its large weights left in their files.
    model: Any
    folder: Path
    # The shard of each stored tensor.
    places: dict[str, Path]
    # The dtype to store in, if not each tensor's own.
    dtype: torch.dtype | None


class _NotStreamable(Exception):
    pass


def _read(shard: Path, key: str) -> torch.Tensor:
    """A view of the file, whose pages leave memory with it."""
    with safe_open(shard, "pt") as file:
        return file.get_tensor(key)


def _skeleton(kind: Any, config: Any, values: Mapping[str, Callable[[], torch.Tensor]]) -> Any:
    """The model of a config, with parameters that `values` makes when they are needed."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(without_memory),
        torch.random.fork_rng([]),
    ):
        model = kind(copy.deepcopy(config)).eval()
    first, tensors = first_names(model), named_tensors(model)
    if values.keys() != {first[key] for key in model.state_dict()}:
        raise _NotStreamable
    replacements: dict[str, torch.Tensor] = {}
    for key, make in values.items():
        own = tensors[key]
        is_large = own.is_meta and own.numel() >= deferred.LARGE
        found = (
            Deferred.of(own.shape, own.dtype, torch.device("cpu"), make)
            if is_large
            else make().to(own.dtype, copy=True)
        )
        if found.shape != own.shape:
            raise _NotStreamable
        replacements[key] = found
    swap_tensors(model, replacements)
    return model


def open_sharded(index: Path, dtype: torch.dtype | None) -> Sharded | None:
    config_file = index.with_name("config.json")
    if (
        index.name != INDEX
        or not config_file.is_file()
        or "model_type" not in (settings := read_json(config_file))
    ):
        return None
    try:
        places, shapes = {}, {}
        for shard in shards_of(index):
            with safe_open(shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    places[key], shapes[key] = shard, file.get_slice(key).get_shape()
                    if file.get_slice(key).get_dtype() not in ("F32", "F16", "BF16"):
                        return None
        with pretrained.quietly():
            kind, config = pretrained.class_and_config(settings, index.parent)
            model = _skeleton(
                kind, config, {key: partial(_source, s, key, dtype) for key, s in places.items()}
            )
    except GrowkitError:
        raise
    except Exception:
        return None
    fits = all(
        list(tensor.shape) == shapes[key] for key, tensor in named_tensors(model).items() if key in shapes
    )
    return Sharded(model, index.parent, places, dtype) if fits else None


def _source(shard: Path, key: str, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = _read(shard, key)
    return tensor.to(dtype or tensor.dtype)


def widen(
    source: Sharded, request: Request, shapes: Sequence[Sequence[int]], target: Path | None
) -> Report | None:
    """Write the grown folder, unless `target` is None, and verify it as rebuilt from its own files."""
    if request.strategy != "widen" or not request.native:
        return None
    model, example = source.model, example_for(source.model, shapes)
    notes: list[str] = []
    trace = trace_model(model, example)
    planner, step = first_plan(model, trace, request, notes)
    if planner.eps_fields is None or trace.train_modules:
        return None
    _check_room(source, step, target)
    # One pass for both the example and fresh inputs, since each pass reads every weight.
    fresh = example.fresh().kwargs
    both = Example((), {name: torch.cat([tensor, fresh[name]]) for name, tensor in example.kwargs.items()})
    expected = run(model, both)
    with borrowed(model):
        exact = grow_tensors(named_tensors(model), step)
        install(model, step, {})
        config = copy.deepcopy(model.config)

    def measure(values: Mapping[str, Callable[[], torch.Tensor]]) -> tuple[float, int]:
        with pretrained.quietly():
            grown = _skeleton(type(model), config, values)
        return difference(
            expected, old_outputs(run(grown, widen_example(both, step)), step)
        ), count_parameters(grown)

    try:
        with atomic(target) if target else nullcontext() as folder:
            stored = (
                _write(source, step, config, folder)
                if folder
                else {k: partial(_grown, source, step, k) for k in source.places}
            )
            rounded = {
                key
                for key in exact
                if key in stored and step.tensors[key].rounds and _dtype(source, key).itemsize < 4
            }
            found, count = measure(stored | {key: partial(values_of, exact[key]) for key in rounded})
            if not found <= (tolerance(trace) if request.is_exact else torch.finfo().max):
                raise _NotStreamable
            as_stored = measure(stored)[0] if rounded else None
    except _NotStreamable:
        return None
    if source.dtype:
        notes.append(f"the weights were first converted to {source.dtype}")
    return Report(
        "widen", request.init, changes(planner), count_parameters(model), count, found, as_stored, notes=notes
    )


def _dtype(source: Sharded, key: str) -> torch.dtype:
    return source.dtype or _read(source.places[key], key).dtype


def _grown(source: Sharded, step: Widen, key: str, out: torch.Tensor | None = None) -> torch.Tensor:
    old = _source(source.places[key], key, source.dtype)
    if (growth := step.tensors.get(key)) is None:
        return old
    scales = {growth.scaled_by: named_tensors(source.model)[growth.scaled_by]} if growth.scaled_by else {}
    if growth.rounds:
        return grow_tensor(key, {key: old.float(), **scales}, growth, step).to(old.dtype)
    return grow_tensor(key, {key: old, **scales}, growth, step, out)


def _outline(source: Sharded, step: Widen) -> dict[Path, dict[str, torch.Tensor]]:
    """For each new shard, its tensors without their memory."""
    shards: dict[Path, dict[str, torch.Tensor]] = {}
    tensors = named_tensors(source.model)
    for key, shard in source.places.items():
        shape = step.tensors.get(key, TensorGrowth()).new_shape(tuple(tensors[key].shape))
        shards.setdefault(shard, {})[key] = torch.empty(shape, dtype=_dtype(source, key), device="meta")
    return shards


def _size(shard: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in shard.values())


def _check_room(source: Sharded, step: Widen, target: Path | None) -> None:
    sizes = [_size(shard) for shard in _outline(source, step).values()]
    if 2 * max(sizes) > (free := psutil.virtual_memory().available):
        raise RequestError(
            f"the growth would take {2 * max(sizes) / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        )
    if target:
        disk = psutil.disk_usage(
            str(next(folder for folder in target.absolute().parents if folder.exists()))
        ).free
        if sum(sizes) > disk:
            raise CheckpointError(
                f"{target} would take {sum(sizes) / 1e9:,.1f} GB, and the disk has {disk / 1e9:.1f} GB"
            )


def _write(source: Sharded, step: Widen, config: Any, folder: Path) -> dict[str, Callable[[], torch.Tensor]]:
    folder.mkdir()
    shards = _outline(source, step)
    sizes = [_size(outline) for outline in shards.values()]
    # Fresh memory takes longer to get from the system than to fill, so all shards use the same.
    memory = torch.empty(max(sizes), dtype=torch.uint8)
    for (shard, outline), size in zip(shards.items(), sizes, strict=True):
        # With the widest dtypes first, every tensor is aligned.
        keys = sorted(outline, key=lambda key: -outline[key].itemsize)
        parts = memory[:size].split([outline[key].nbytes for key in keys])
        grown = {
            key: _grown(source, step, key, part.view(outline[key].dtype).view(outline[key].shape))
            for key, part in zip(keys, parts, strict=True)
        }
        save_file(grown, folder / shard.name, {"format": "pt"})
    places = {key: shard.name for key, shard in source.places.items()}
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": places}, indent=2)
    )
    config.dtype = source.dtype or config.dtype
    config.save_pretrained(folder)
    pretrained.copy_companions(source.folder, folder)
    return {key: partial(_read, folder / name, key) for key, name in places.items()}
