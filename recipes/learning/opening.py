"""From what the user names to a model, and back to a file. growkit's own sources do the work."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing, preprocessing_of
from growkit.recipes.learning.classifier import KIND, Classifier
from growkit.recipes.learning.storage import restore
from growkit.recipes.scenarios.start import NOTE
from torch import nn

from growkit.apply.copying import copy_with
from growkit.errors import CheckpointError, refusing
from growkit.integrations.libraries import is_from, optional
from growkit.pipeline.analysis import core_of
from growkit.sources import naming
from growkit.sources.opening import Source, open_source
from growkit.sources.saving import write_checkpoint
from growkit.store.files import PathLike
from growkit.store.metadata import Tensors
from growkit.store.readers import READERS, kind_in

# The note that marks a lesson in progress.
UNFINISHED = "unfinished_lesson"
Architecture = nn.Module | str | None


class Pretrained(NamedTuple):
    backbone: nn.Module
    preprocessing: Preprocessing
    notes: list[str]


def open_checkpoint(path: PathLike, architecture: Architecture) -> Source:
    try:
        return open_source(path, architecture)
    except CheckpointError as error:
        # These commands have another name for the option that gives a file's architecture.
        message = str(error).replace("--model", "--architecture").replace("model=", "architecture=")
        raise CheckpointError(message) from error


def stored_model(source: Source) -> nn.Module:
    if UNFINISHED in source.stored_notes:
        raise CheckpointError(f"{source.path} is an unfinished lesson; repeat its command to finish it")
    kind = kind_in(source.stored_notes)
    return READERS[kind](source.model, source.extras, source.stored_notes) if kind else source.model


def open_start(model: PathLike | nn.Module, architecture: Architecture) -> Classifier | Pretrained:
    """An earlier result to go on with, or a pretrained model. Either is a copy of its own."""
    if isinstance(model, Classifier):
        backbone, extras, notes = model.checkpoint_parts()
        return restore(_copy(backbone), {key: t.detach().cpu().clone() for key, t in extras.items()}, notes)
    if isinstance(model, nn.Module):
        return _pretrained(model, None, [])
    if isinstance(model, str) and not os.path.exists(model) and architecture is None:
        if naming.is_factory(model) and not re.match(r"[A-Za-z]:[\\/](?!.*:)", model):
            return _pretrained(naming.from_factory(model), None, [])
        model = _by_name(model)
        if isinstance(model, nn.Module):
            return _pretrained(model, None, [])
    source = open_checkpoint(model, architecture)
    opened = stored_model(source)
    if KIND in source.stored_notes:
        assert isinstance(opened, Classifier)
        return opened
    if opened is not source.model:
        raise ConfigError(f"{model} is a {kind_in(source.stored_notes)} model, which only predicts")
    start = _pretrained(opened, source.path.parent, source.notes)
    if run := source.stored_notes.get(NOTE):
        with refusing(CheckpointError, f"the preprocessing in {model} is damaged"):
            preprocessing = Preprocessing.model_validate(run["preprocessing"])
        note = "This model's features are used; the classes of its run are not kept"
        return Pretrained(start.backbone, preprocessing, [note])
    return start


def _by_name(name: str) -> nn.Module | str:
    """torchvision's model with its default weights, or the hub id of timm's. Other names stay as they are."""
    library, _, short = name.rpartition(":")
    if (
        "/" in name
        or library not in ("", "torchvision", "timm")
        or name.endswith((".safetensors", ".pt", ".pth"))
    ):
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


def _copy(model: nn.Module) -> nn.Module:
    return copy_with(core_of(model), {}).to("cpu", torch.float32).eval()


def _pretrained(model: nn.Module, folder: Path | None, notes: list[str]) -> Pretrained:
    preprocessing = preprocessing_of(core_of(model), folder)
    backbone = _copy(_image_part(model))
    if not any(parameter.ndim > 1 for parameter in backbone.parameters()):
        raise ConfigError("the model has no linear or convolutional layer")
    if preprocessing is None:
        stem = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
        grey: dict[str, Any] = {"mean": (0.449,), "std": (0.226,)} if stem and stem.in_channels == 1 else {}
        size = getattr(getattr(backbone, "config", None), "image_size", None)
        preprocessing = Preprocessing(size=size if isinstance(size, int) and size <= 512 else 224, **grey)
        notes = [*notes, "The model states no preprocessing, so it gets ImageNet's"]
    return Pretrained(backbone, preprocessing, notes)


def _image_part(model: nn.Module) -> nn.Module:
    """Of a transformers model for images and text, such as CLIP, the part that reads images."""
    for name in ("vision_model", "encoder") if is_from(model, "transformers") else ():
        part: Any = getattr(model, name, None)
        # A part with a config of its own is a whole model, and not just the blocks of one.
        if getattr(part, "main_input_name", None) == "pixel_values" and part.config is not model.config:
            return part
    return model


def write(
    classifier: Classifier, path: Path, extras: Tensors | None = None, notes: dict[str, Any] | None = None
) -> None:
    backbone, own_extras, own_notes = classifier.checkpoint_parts()
    write_checkpoint(backbone, path, own_extras | (extras or {}), own_notes | (notes or {}))
