"""transformers folders. They are read and written by transformers, which renames keys on the way."""

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError, refusing, some
from growkit.integrations.json_files import read_json
from growkit.integrations.transformers import (
    adopt_generation_config,
    fits_config,
    offline,
    quietly,
    without_code,
    write_generation_config,
)
from growkit.integrations.transformers_folders import (
    ADAPTER_CONFIG,
    finish_config,
    folder_class,
    with_adapter,
)
from growkit.pipeline.history import Architecture, History, history_of
from growkit.pipeline.new_entries import read_sidecar
from growkit.sources import differences
from growkit.sources.architectures import within
from growkit.sources.differences import computes_the_same
from growkit.sources.examples import example_for
from growkit.sources.locating import locate
from growkit.sources.unused import find_unused
from growkit.sources.weights import read_weights
from growkit.store.files import find
from growkit.store.metadata import Tensors
from growkit.trace import attributes
from growkit.trace.restore import restoring
from growkit.verify.difference import difference
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import run


class Pretrained(NamedTuple):
    model: Any
    # The folder's weights that the model has no place for.
    unused: Tensors
    notes: list[str]


def read_pretrained(
    settings: dict[str, Any], tensors: Tensors, folder: Path, trust_remote_code: bool | None = None
) -> Pretrained:
    """Build the model that config.json describes, with these weights and the folder's adapter."""
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    with refusing(CheckpointError, f"transformers can't load {folder}"), quietly(), torch.random.fork_rng([]):
        kind, config = folder_class(settings, folder, tensors.keys(), trust_remote_code)
        with offline(), within(tensors):
            model, info = kind.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                # What the file has counts, not what the config says. transformers takes one dtype for all.
                dtype=reduce(torch.promote_types, dtypes),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    read_generation_config(model, folder, settings)
    problems = {
        "missing": info["missing_keys"],
        "of another shape": [key for key, *_ in info["mismatched_keys"]],
    }
    if listed := [f"{what}: {some(sorted(keys), 3)}" for what, keys in problems.items() if keys]:
        raise CheckpointError(f"the weights don't fit {folder / 'config.json'}; {'; '.join(listed)}")
    unused, notes = find_unused(model, tensors, info["unexpected_keys"], folder), []
    if find(folder, ADAPTER_CONFIG):
        notes = [_merge_adapter(model, folder)]
    elif len(dtypes) > 1:
        _restore_dtypes(model, tensors)
    History(describe(model, History()), confirmed=True, new=read_sidecar(folder)).attach(model)
    return Pretrained(model, unused, notes)


def main_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """The dtype that most of the floating-point numbers have."""
    counts = Counter[torch.dtype]()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return counts.most_common(1)[0][0]


def _restore_dtypes(model: nn.Module, stored: Tensors) -> None:
    """Give each tensor the file's dtype. One that was renamed gets the main one, if that keeps its values."""
    main = main_dtype(stored.values())
    for name, tensor in model.state_dict(keep_vars=True).items():
        dtype = stored[name].dtype if name in stored else main
        if tensor.is_floating_point() and torch.equal(narrow := tensor.data.to(dtype), tensor):
            tensor.data = narrow


def unify_dtypes(model: nn.Module) -> None:
    """Raise the model to float32, which keeps all its values, if it does not run with its mixed dtypes."""
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        with Attempt("making an input"):
            example = example_for(model)
            with Attempt("running with mixed dtypes") as attempt:
                run(model, example)
            if attempt.error:
                promote(model, example)


def _merge_adapter(model: Any, folder: Path) -> str:
    """Add the adapter to the weights, as the model that `from_pretrained` gives has it. Return a note."""
    was_half = any(parameter.itemsize < 4 for parameter in model.parameters())
    example = promote(model, example_for(model))
    text = f"can't merge the adapter in {folder}; merge it with peft, or move it out of the folder"
    with refusing(CheckpointError, text), offline(), warnings.catch_warnings(action="ignore"):
        with torch.random.fork_rng([]):
            wrapped = with_adapter(model, folder)
        expected = run(model, example)
        wrapped.merge_and_unload(safe_merge=True)
        if not difference(expected, run(model.eval(), example)) <= 10 * TOLERANCES[torch.float32]:
            raise ValueError("the merged weights compute something else")
    vars(model).pop("peft_config", None)
    model.requires_grad_()
    precision = ", in float32, since 16 bits would round much of it away; --dtype converts it" * was_half
    return f"the folder's adapter was merged into the weights{precision}"


def describe(model: Any, history: History) -> Architecture | None:
    """The model's class with its config of today, less what growth has changed in it."""
    if type(model).__module__.partition(".")[0] != "transformers":
        return None
    holder = nn.Module()
    holder.config = copy.deepcopy(model.config)
    name = type(model).__name__
    for plan in reversed(history.plans):
        plan.revert_config(holder)
        name = plan.class_before(name)
    options = {"config": without_code(json.loads(holder.config.to_json_string(use_diff=False)))}
    if model.can_generate():
        options["generation_config"] = json.loads(model.generation_config.to_json_string())
    return Architecture("transformers", name, options)


def read_generation_config(model: Any, folder: Path, settings: dict[str, Any]) -> None:
    file = find(folder, "generation_config.json") if model.can_generate() else None
    adopt_generation_config(model, read_json(file) if file else None, settings)


def write_pretrained(model: Any, folder: Path, unused: Tensors) -> bool:
    """Write an ordinary model folder, and say whether stock transformers rebuilds the same model from it."""
    if not fits_config(model):
        return False
    dtypes = {parameter.dtype for parameter in model.parameters()}
    with quietly(), offline(), torch.random.fork_rng([]):
        with restoring(model), refusing(CheckpointError, "transformers can't save this model"):
            if model.can_generate():
                model.generation_config = type(model.generation_config)()
            model.save_pretrained(folder, state_dict=model.state_dict() | unused, max_shard_size="5GB")
        finish_config(model, folder, main_dtype(model.parameters()))
        write_generation_config(model, folder)
        written = read_weights(locate(folder)).tensors if unused else {}
        if not differences.same_weights(unused, {key: written[key] for key in unused if key in written}):
            raise CheckpointError(f"transformers does not save {some(list(unused))} as they were")
        with Attempt("loading the written folder"):
            dtype = reduce(torch.promote_types, dtypes) if len(dtypes) > 1 else "auto"
            return is_the_same(model, type(model).from_pretrained(folder, dtype=dtype))
    return False


def is_the_same(model: nn.Module, rebuilt: nn.Module) -> bool:
    """Decide whether what a library has loaded is this model, in its weights, layers and settings."""
    settings = differences.other_settings(model, rebuilt)
    # A run in eval mode shows nothing of dropout.
    unseen = [*dict(differences.other_layers(model, rebuilt))]
    unseen += [path for path in settings if re.search(r"(\.p|drop[^.]*)$", path)]
    if any(plan.change.added for plan in (history_of(model) or History()).plans):
        # A constructor spreads the rates of stochastic depth over the new number of blocks.
        unseen = [path for path in unseen if not re.search("drop_path|stochastic_depth", path)]
    if unseen:
        return False
    doubts = [*settings, *differences.doubts(model, rebuilt)]
    is_stored = differences.same_weights(model.state_dict(), rebuilt.state_dict())
    if is_stored and not doubts:
        return True
    is_plausible = is_stored and not differences.has_code(model, doubts)
    return computes_the_same(
        model, rebuilt, is_plausible and attributes.numbers(model) == attributes.numbers(rebuilt)
    )
