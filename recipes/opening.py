"""Open the model that a user names, with what is known of its classes and its preprocessing."""

import copy
import os
import re
from pathlib import Path
from typing import NamedTuple

from growkit.recipes.config.shared import DATASETS, Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing, preprocessing_of
from pydantic import BaseModel
from torch import nn

from growkit.errors import CheckpointError, refusing
from growkit.integrations.libraries import optional
from growkit.pipeline.analysis import core_of
from growkit.sources import naming
from growkit.sources.opening import Source, open_source
from growkit.store import run_note
from growkit.store.files import PathLike

# The note that marks a lesson in progress.
UNFINISHED = "unfinished_lesson"
Architecture = nn.Module | str | None


class Start(BaseModel):
    """How a model takes images and, if a run made it, its classes. A run stores this with its own model."""

    classes: list[str] = []
    preprocessing: Preprocessing | None = None
    # In a run's config.json: of the weights that it started from.
    checksum: int | None = None


class Opened(NamedTuple):
    model: nn.Module
    start: Start
    # "classifier" or "routed", for a file that holds more than a network.
    kind: str | None
    notes: list[str]


def open_model(
    name: PathLike | nn.Module, architecture: Architecture = None, for_images: bool = True
) -> Opened:
    """Open a module, a file, a folder, a hub id, a torchvision or timm name, or `module:factory`."""
    found = _by_name(name) if isinstance(name, str) and not (architecture or os.path.exists(name)) else name
    try:
        source = Source(found, Path()) if isinstance(found, nn.Module) else open_source(found, architecture)
    except CheckpointError as error:
        # These commands have another name for the option that gives a file's architecture.
        message = str(error).partition(" or growkit.load(")[0].replace("--model", "--architecture")
        message = message.replace("model=", "architecture=")
        if "--trust-remote-code" in message:
            message = f"{name} has code of its own; open it in a function, and name that: file.py:factory"
        raise CheckpointError(message) from error
    if UNFINISHED in (notes := source.stored_notes):
        raise CheckpointError(f"{name} is an unfinished lesson; repeat its command to finish it")
    kind, core = source.kind, core_of(source.model)
    if for_images and _takes_no_images(core):
        raise ConfigError(
            f"{type(core).__name__} does not take images, and this command is for image classifiers only"
        )
    if note := (run_note.attached(core) | notes).get(run_note.NOTE):
        with refusing(CheckpointError, "the model's classes or its preprocessing are damaged"):
            start = Start.model_validate(note)
    else:
        folder = source.path.parent if source.path.name else None
        start = Start(preprocessing=preprocessing_of(core, folder) if for_images and not kind else None)
    return Opened(source.whole_model(), start, kind, source.notes)


def _takes_no_images(model: nn.Module) -> bool:
    """Whether the model says that it reads something else, as transformers' models for text and speech do."""
    inputs = {getattr(module, "main_input_name", None) for module in model.modules()} - {None}
    return bool(inputs) and "pixel_values" not in inputs


def names_factory(name: str) -> bool:
    """Whether this is `module:name` or `file.py:name`, and no library's model or Windows path."""
    return naming.is_factory(name) and not re.match(r"[A-Za-z]:[\\/](?!.*:)", name)


def open_for_run(config: Config) -> Opened:
    """Open the model that a run starts from. A module is copied, since the run trains it."""
    model = config.given.model
    if model is None and config.model.startswith("<"):
        raise ConfigError(f"this run trains your own {config.model[1:-1]}; give that as its model again")
    source = config.model if model is None else copy.deepcopy(model).cpu()
    return open_model(source, config.architecture, for_images=config.scenario != DATASETS)


def _by_name(name: str) -> nn.Module | str:
    """A factory's model, torchvision's with its default weights, or the hub id of timm's. Else the name."""
    if names_factory(name):
        return naming.from_factory(name)
    library, _, short = name.rpartition(":")
    if re.search(r"[/\\]|\.(safetensors|pth?)$", name):
        return name
    models = optional("torchvision.models")
    if library == "torchvision" or (not library and short in models.list_models()):
        with refusing(CheckpointError, f"can't get torchvision's pretrained {short}"):
            return models.get_model(short, weights="DEFAULT", progress=False)
    timm = optional("timm")
    with refusing(CheckpointError, f"timm has no pretrained {short}"):
        if library or timm.is_model(short):
            return timm.models.get_pretrained_cfg(short).hf_hub_id.removeprefix("hf-hub:")
    return name
