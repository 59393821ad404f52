"""Make a classifier that knows no class yet from a pretrained model."""

import glob
import inspect
import warnings
from functools import partial

import torch
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.learning.classifier import Classifier, Description
from growkit.recipes.learning.features import Features, run_backbone
from growkit.recipes.learning.heads import Head
from growkit.recipes.learning.held_out import HeldOut
from growkit.recipes.learning.statistics import Statistics
from growkit.recipes.learning.taps import choose_taps
from growkit.recipes.learning.variants import METHODS
from torch import nn

import growkit
from growkit.errors import Attempt, GrowkitError
from growkit.integrations.transformers import StockLoaderWarning

_NEW_CHANNELS = 16
_RANDOM_FEATURES = 5000


def new_classifier(
    backbone: nn.Module, method: str, preprocessing: Preprocessing, example: torch.Tensor, seed: int
) -> tuple[Classifier, bool, list[str]]:
    """Also whether the backbone grew, which it does in place, and notes. `example` is a few of its inputs."""
    variant, notes = METHODS[method], []
    interpolate = _needs_interpolation(backbone.eval(), example)
    if variant.grows:
        try:
            _widen(backbone, example, interpolate, seed)
        except GrowkitError as error:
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
    classifier = Classifier(
        Description(
            method=method, preprocessing=preprocessing, taps=taps, interpolate_pos_encoding=interpolate
        ),
        features,
        Head(torch.zeros(width), torch.zeros(0, width), torch.zeros(0)),
        Statistics.empty(width, diagonal=variant.head == "nearest_mean"),
        HeldOut.empty(width),
    )
    return classifier.to(example.device), variant.grows and not notes, notes


@torch.no_grad()
def _needs_interpolation(backbone: nn.Module, example: torch.Tensor) -> bool:
    """transformers' ViTs take another size than their own only if they are told to."""
    may_interpolate = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
    for interpolate in (False, True) if may_interpolate else (False,):
        with Attempt("running the model") as attempt:
            run_backbone(backbone, example, interpolate)
            return interpolate
    raise ConfigError(
        f"the model does not take images of shape {list(example.shape[1:])} ({attempt.error}); "
        "--image-size sets their size"
    )


def _widen(backbone: nn.Module, example: torch.Tensor, interpolate: bool, seed: int) -> None:
    """Inside the blocks, where one layer writes a group. The residual stream keeps its width."""
    inputs = {"pixel_values": example, "interpolate_pos_encoding": True} if interpolate else example
    groups = growkit.analyze(backbone, inputs).groups
    inner = [glob.escape(group.writers[0]) for group in groups if not group.held and len(group.writers) == 1]
    with warnings.catch_warnings(action="ignore", category=StockLoaderWarning):
        growkit.expand(backbone, inputs, _NEW_CHANNELS, only=inner, native=False, seed=seed, inplace=True)
