"""torchvision's models, by name."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.integrations.detectors import class_layers
from growkit.integrations.libraries import optional
from growkit.integrations.transformers import shapes_of
from growkit.torch_private import Convolution

_OPTIONS = frozenset(
    {"num_classes", "in_chans", "aux_logits", "aux_loss", "transform_input", "num_keypoints", "frozen_norms"}
)


def build(name: str, options: dict[str, Any]) -> nn.Module:
    models = optional("torchvision.models")
    if unknown := options.keys() - _OPTIONS:
        raise ValueError(f"unknown options {sorted(unknown)}")
    channels, has_frozen_norms = options.pop("in_chans", 3), options.pop("frozen_norms", False)
    if "weights_backbone" in models.get_model_builder(name).__wrapped__.__annotations__:
        options["weights_backbone"] = None
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    model: nn.Module = models.get_model(name, weights=None, **options)
    # A detector gets these if it is built on a pretrained backbone.
    for path, layer in list(model.named_modules()) if has_frozen_norms else ():
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(path, optional("torchvision.ops").FrozenBatchNorm2d(layer.num_features))
    if channels != 3:
        stem: Any = next(m for m in model.modules() if isinstance(m, Convolution))
        stem.weight = nn.Parameter(torch.empty(stem.out_channels, channels, *stem.kernel_size))
        stem.in_channels = channels
        nn.init.kaiming_normal_(stem.weight)
    return model


def recognise_detector(model: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the name and options of the detector that has this model's class, keys and shapes."""
    modules = list(model.named_modules())
    if not type(model).__module__.startswith("torchvision.") or not (heads := class_layers(modules)[0]):
        return None
    options: dict[str, Any] = {
        "num_classes": len(model.get_submodule(heads[0].path).weight) // heads[0].anchors
    }
    if any(type(layer).__name__ == "FrozenBatchNorm2d" for _, layer in modules):
        options["frozen_norms"] = True
    if points := getattr(getattr(model, "roi_heads", None), "keypoint_predictor", None):
        options["num_keypoints"] = points.out_channels
    models = optional("torchvision.models")
    for name in models.list_models(models.detection):
        if inspect.signature(models.get_model_builder(name)).return_annotation is type(model):
            with Attempt(f"building {name}"), torch.device("meta"), torch.random.fork_rng([]):
                if shapes_of(build(name, dict(options))) == shapes_of(model):
                    return name, options
    return None


def options_for(name: str, keys: Collection[str], takes_rgb: bool) -> dict[str, Any]:
    """What a checkpoint with these keys asks of the model, besides its sizes."""
    if name in ("googlenet", "inception_v3"):
        # Both are published with a transform of the input, which the weights don't show.
        return {
            "aux_logits": any(key.lower().startswith("aux") for key in keys),
            "transform_input": takes_rgb,
        }
    return {"aux_loss": True} if any(key.startswith("aux_classifier") for key in keys) else {}


def options_of(model: nn.Module) -> dict[str, Any]:
    return {key: vars(model)[key] for key in ("transform_input",) if key in vars(model)}


def input_shape(model: nn.Module, stem: Any) -> list[int] | None:
    if stem is None or not type(model).__module__.startswith("torchvision."):
        return None
    frames = [16] * (len(stem.kernel_size) - 2)
    side = getattr(model, "image_size", 299 if hasattr(model, "AuxLogits") else 224)
    return [1, stem.in_channels, *frames, side, side]
