"""transformers folders. They are read and written by transformers, which renames keys on the way."""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError, refusing, some
from growkit.integrations.transformers import (
    COMPANIONS,
    class_and_config,
    quietly,
    read_generation_config,
    without_code,
)
from growkit.pipeline.history import Architecture, History
from growkit.sources.examples import example_for
from growkit.store.metadata import Tensors
from growkit.trace import attributes
from growkit.trace.restore import restoring
from growkit.trace.tensors import named_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import run


def read_pretrained(settings: dict[str, Any], tensors: Tensors, folder: Path) -> tuple[nn.Module, list[str]]:
    """The model that config.json describes, with these weights, and notes for the report."""
    with (
        refusing(CheckpointError, f"transformers can't load {folder}"),
        quietly(),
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
    read_generation_config(model, folder)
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
    History(describe(model, History()), confirmed=True).attach(model)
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
    for step in reversed(history.steps):
        for path, (old, _) in step.attributes.items():
            if path.startswith("config."):
                attributes.write(holder, path, old)
    options = {"config": without_code(json.loads(holder.config.to_json_string(use_diff=False)))}
    if model.can_generate():
        options["generation_config"] = json.loads(model.generation_config.to_json_string())
    return Architecture("transformers", type(model).__name__, options)


def fits_config(model: Any) -> bool:
    """Whether the model's config builds a model of its shapes."""
    with quietly(), torch.device("meta"), Attempt("building the model from its config"):
        return _shapes(type(model)(copy.deepcopy(model.config))) == _shapes(model)
    return False


def write_pretrained(model: Any, folder: Path) -> bool:
    """Write an ordinary model folder, and say whether stock transformers rebuilds the same model from it."""
    if not fits_config(model):
        return False
    with quietly(), restoring(model):
        model.save_pretrained(folder, max_shard_size="5GB")
        with Attempt("loading the written folder"):
            return _computes_the_same(model, type(model).from_pretrained(folder, dtype="auto"))
    return False


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _computes_the_same(model: nn.Module, rebuilt: nn.Module) -> bool:
    ours, theirs = named_tensors(model), named_tensors(rebuilt)
    is_identical = ours.keys() == theirs.keys() and all(
        torch.equal(tensor.cpu(), theirs[name].to(tensor.dtype)) for name, tensor in ours.items()
    )
    if is_identical and attributes.numbers(model) == attributes.numbers(rebuilt):
        return True
    example = example_for(rebuilt)
    theirs_out = run(rebuilt, promote(rebuilt, example))
    device = next(model.parameters()).device
    ours_out = run(model, promote(model, example.map(lambda tensor: tensor.to(device))))
    return difference(ours_out, theirs_out) <= TOLERANCES[torch.float32]


def copy_companions(source: Path, target: Path) -> None:
    for file in (file for pattern in COMPANIONS for file in source.glob(pattern)):
        is_stale = file.name == "config.json" or file.name.endswith(".index.json")
        if file.is_file() and not is_stale and not (target / file.name).exists():
            shutil.copyfile(file, target / file.name)
