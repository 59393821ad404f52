"""transformers folders. They are read and written by transformers, which renames keys on the way."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError, refusing, some
from growkit.integrations.transformers import (
    adopt_generation_config,
    class_and_config,
    fits_config,
    offline,
    quietly,
    without_code,
    write_generation_config,
)
from growkit.pipeline.history import Architecture, History
from growkit.pipeline.new_entries import read_sidecar
from growkit.sources import differences
from growkit.sources.architectures import within
from growkit.sources.differences import computes_the_same
from growkit.sources.weights import read_json
from growkit.store.files import find
from growkit.store.metadata import Tensors
from growkit.trace import attributes
from growkit.trace.restore import restoring


def read_pretrained(settings: dict[str, Any], tensors: Tensors, folder: Path) -> tuple[nn.Module, list[str]]:
    """The model that config.json describes, with these weights, and notes for the report."""
    with (
        refusing(CheckpointError, f"transformers can't load {folder}"),
        quietly(),
        offline(),
        within(tensors),
        torch.random.fork_rng(devices=[]),
    ):
        kind, config = class_and_config(settings, folder)
        floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
        model, info = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            # What the file has counts, not what the config says.
            dtype=max(floats, key=lambda tensor: tensor.numel()).dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    read_generation_config(model, folder, settings)
    problems = {
        "missing": info["missing_keys"],
        "of another shape": [key for key, *_ in info["mismatched_keys"]],
    }
    # Checkpoints often carry heads that their class ignores; further blocks mean that the config is wrong.
    patterns = {re.sub(r"\d+", "", key) for key in model.state_dict()}
    problems["not in the model"] = [
        key for key in info["unexpected_keys"] if re.sub(r"\d+", "", key) in patterns
    ]
    if listed := [f"{what}: {some(sorted(keys), 3)}" for what, keys in problems.items() if keys]:
        raise CheckpointError(f"the weights don't fit {folder / 'config.json'}; {'; '.join(listed)}")
    History(describe(model, History()), confirmed=True, new=read_sidecar(folder)).attach(model)
    unused = sorted(info["unexpected_keys"])
    return model, [f"{kind.__name__} has no place for these, so they are left out: {some(unused)}"] * bool(
        unused
    )


def describe(model: Any, history: History) -> Architecture | None:
    """The model's class with its config of today, less what growth has changed in it."""
    if type(model).__module__.partition(".")[0] != "transformers":
        return None
    holder = nn.Module()
    holder.config = copy.deepcopy(model.config)
    for plan in reversed(history.plans):
        plan.revert_config(holder)
    options = {"config": without_code(json.loads(holder.config.to_json_string(use_diff=False)))}
    if model.can_generate():
        options["generation_config"] = json.loads(model.generation_config.to_json_string())
    return Architecture("transformers", type(model).__name__, options)


def read_generation_config(model: Any, folder: Path, settings: dict[str, Any]) -> None:
    file = find(folder, "generation_config.json") if model.can_generate() else None
    adopt_generation_config(model, read_json(file) if file else None, settings)


def write_pretrained(model: Any, folder: Path) -> bool:
    """Write an ordinary model folder, and say whether stock transformers rebuilds the same model from it."""
    if not fits_config(model):
        return False
    with quietly(), offline(), torch.random.fork_rng([]):
        with restoring(model):
            if model.can_generate():
                model.generation_config = type(model.generation_config)()
            model.save_pretrained(folder, max_shard_size="5GB")
        write_generation_config(model, folder)
        with Attempt("loading the written folder"):
            return is_the_same(model, type(model).from_pretrained(folder, dtype="auto"))
    return False


def is_the_same(model: nn.Module, rebuilt: nn.Module) -> bool:
    settings = differences.other_settings(model, rebuilt)
    # A run in eval mode shows nothing of dropout.
    if any(differences.other_layers(model, rebuilt)) or any(
        re.search(r"(\.p|drop[^.]*)$", path) for path in settings
    ):
        return False
    doubts = [*settings, *differences.doubts(model, rebuilt)]
    is_stored = differences.same_weights(model.state_dict(), rebuilt.state_dict())
    if is_stored and not doubts:
        return True
    is_plausible = is_stored and not differences.has_code(model, doubts)
    return computes_the_same(
        model, rebuilt, is_plausible and attributes.numbers(model) == attributes.numbers(rebuilt)
    )
