"""transformers folders. They are read and written by transformers, which renames keys on the way."""

import copy
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, GrowkitError, first_line, some
from growkit.history import Architecture, History
from growkit.plan.steps import Widen
from growkit.store.architectures import optional, transformers_class, without_code
from growkit.store.examples import example_for
from growkit.store.weights import Tensors
from growkit.trace import attributes
from growkit.trace.borrow import borrowed, named_tensors
from growkit.verify import TOLERANCES, difference, promote, run

# What a tokenizer or processor needs. Weights in other formats would be stale, and code is not passed on.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "LICENSE*")


@contextmanager
def quietly() -> Iterator[None]:
    """Without progress bars and load reports; what they would say is checked here."""
    logging = optional("transformers").utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def class_and_config(settings: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    if settings.get("quantization_config"):
        raise CheckpointError(f"{folder} holds a quantised model; grow the floating-point model")
    auto = optional("transformers.models.auto.modeling_auto")
    name = (settings.get("architectures") or [None])[0] or auto.MODEL_MAPPING_NAMES.get(
        settings["model_type"]
    )
    kind = transformers_class(str(name or settings["model_type"]))
    return kind, kind.config_class.from_dict(without_code(settings))


def read_pretrained(settings: dict[str, Any], tensors: Tensors, folder: Path) -> tuple[nn.Module, list[str]]:
    """The model that config.json describes, with these weights, and notes for the report."""
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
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
            if model.can_generate() and (folder / "generation_config.json").is_file():
                model.generation_config = type(model.generation_config).from_pretrained(folder)
    except GrowkitError:
        raise
    except Exception as error:
        raise CheckpointError(f"transformers can't load {folder} ({first_line(error)})") from error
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
        for path, (old, _) in step.attributes.items() if isinstance(step, Widen) else ():
            if path.startswith("config."):
                attributes.write(holder, path, old)
    options = {"config": without_code(json.loads(holder.config.to_json_string(use_diff=False)))}
    if model.can_generate():
        options["generation_config"] = json.loads(model.generation_config.to_json_string())
    return Architecture("transformers", type(model).__name__, options)


def write_pretrained(model: Any, folder: Path) -> bool:
    """Write an ordinary model folder, and say whether stock transformers rebuilds the same model from it."""
    with quietly(), borrowed(model):
        try:
            with torch.device("meta"):
                twin = type(model)(copy.deepcopy(model.config))
        except Exception:
            return False
        if _shapes(twin) != _shapes(model):
            return False
        model.save_pretrained(folder, max_shard_size="5GB")
        try:
            return _computes_the_same(model, type(model).from_pretrained(folder, dtype="auto"))
        except Exception:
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
