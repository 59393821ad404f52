"""Make a classifier that knows no class yet from a pretrained model."""

import glob
import inspect
import warnings
from functools import partial
from typing import Any

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.classifier import Classifier, Description
from growkit.recipes.learning.features import Features, run_backbone
from growkit.recipes.learning.held_out import HeldOut
from growkit.recipes.learning.lesson import Position
from growkit.recipes.learning.taps import choose_taps
from growkit.recipes.learning.variants import METHODS
from torch import nn

import growkit
from growkit.apply.copying import copy_with
from growkit.errors import GrowkitError, first_line
from growkit.integrations.libraries import is_from
from growkit.integrations.transformers import StockLoaderWarning
from growkit.limits import is_out_of_memory
from growkit.pipeline.analysis import core_of
from growkit.sparse.feature_statistics import Head, Statistics

_NEW_CHANNELS = 16
_RANDOM_FEATURES = 5000


def backbone_of(model: nn.Module) -> nn.Module:
    """A float32 copy on the CPU. Of a model for images and text, such as CLIP, only the part for images."""
    for name in ("vision_model", "encoder") if is_from(model, "transformers") else ():
        part: Any = getattr(model, name, None)
        # A part with a config of its own is a whole model, and not just the blocks of one.
        if getattr(part, "main_input_name", None) == "pixel_values" and part.config is not model.config:
            return backbone_of(part)
    if not any(parameter.ndim > 1 for parameter in model.parameters()):
        raise ConfigError("the model has no linear or convolutional layer")
    return copy_with(core_of(model), {}).to("cpu", torch.float32).eval()


def usual_preprocessing(backbone: nn.Module) -> Preprocessing:
    """ImageNet's, for a model that states none."""
    stem = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    grey: dict[str, Any] = {"mean": (0.449,), "std": (0.226,)} if stem and stem.in_channels == 1 else {}
    size = getattr(getattr(backbone, "config", None), "image_size", None)
    return Preprocessing(size=size if isinstance(size, int) and size <= 512 else 224, **grey)


def new_classifier(
    backbone: nn.Module, method: str, preprocessing: Preprocessing, example: torch.Tensor, seed: int
) -> tuple[Classifier, Position]:
    """Make the classifier, and the start of its first lesson. The backbone may grow, in place."""
    variant, notes = METHODS[method], []
    interpolate = _needs_interpolation(backbone.eval(), example)
    if variant.grows:
        try:
            _widen(backbone, example, interpolate, seed)
        except GrowkitError as error:
            if is_out_of_memory(error):
                raise
            notes.append(f"The model's own layers can't be widened, so it has side channels only: {error}")
    call = partial(run_backbone, backbone, example, interpolate)
    taps = choose_taps(backbone, call, len(example), with_side=variant.grows)
    features = Features.drawn(backbone, taps, interpolate, seed).to(example.device)
    with torch.no_grad():
        first, again = features(example), features(example)
    if not first.isfinite().all():
        raise ConfigError("the model gives NaN or infinite features")
    if (first - again).norm() > 1e-3 * first.norm():
        raise ConfigError(
            "the model gives other features each time, even in eval mode; turn off its masking or noise"
        )
    width = first.shape[1]
    if variant.projects:
        draw = torch.randn(
            min(8 * width, _RANDOM_FEATURES), width, generator=torch.Generator().manual_seed(seed)
        )
        features.projection = nn.Parameter(draw / width**0.5, requires_grad=False)
        width = len(draw)
    description = Description(
        method=method, preprocessing=preprocessing, taps=taps, interpolate_pos_encoding=interpolate
    )
    head = Head(torch.zeros(width), torch.zeros(0, width), torch.zeros(0))
    statistics = Statistics.empty(width, diagonal=variant.head == "nearest_mean")
    classifier = Classifier(description, features, head, statistics, HeldOut.empty(width))
    return classifier.to(example.device), Position(variant.grows and not notes, notes=notes)


@torch.no_grad()
def _needs_interpolation(backbone: nn.Module, example: torch.Tensor) -> bool:
    """Whether the model takes this size only with `interpolate_pos_encoding`, as transformers' ViTs do."""
    may_interpolate = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
    for interpolate in (False, True) if may_interpolate else (False,):
        try:
            run_backbone(backbone, example, interpolate)
            return interpolate
        except Exception as error:
            if is_out_of_memory(cause := error):
                raise
    raise ConfigError(
        f"the model does not take images of shape {list(example.shape[1:])} ({first_line(cause)}); "
        "--image-size sets their size"
    ) from cause


def _widen(backbone: nn.Module, example: torch.Tensor, interpolate: bool, seed: int) -> None:
    """Widen the groups that one layer writes, which lie inside blocks. The residual stream stays."""
    inputs = {"pixel_values": example, "interpolate_pos_encoding": True} if interpolate else example
    groups = growkit.analyze(backbone, inputs).groups
    inner = [glob.escape(group.writers[0]) for group in groups if not group.held and len(group.writers) == 1]
    with warnings.catch_warnings(action="ignore", category=StockLoaderWarning):
        growkit.expand(backbone, inputs, _NEW_CHANNELS, only=inner, native=False, seed=seed, inplace=True)
