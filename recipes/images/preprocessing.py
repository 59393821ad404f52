"""How a pretrained model wants its images: the size, the crop and the normalisation."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from growkit.recipes.errors import ConfigError
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from growkit.errors import refusing
from growkit.integrations.libraries import is_from
from growkit.pipeline.history import history_of
from growkit.pipeline.recognition import suggest_architecture

MAX_SIZE = 2048
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Preprocessing(BaseModel):
    """The defaults are ImageNet's, for a model that states nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int = Field(default=224, ge=1, le=MAX_SIZE)
    # For values in [0, 1], in the order of the model's channels. One entry means a model for grey images.
    mean: tuple[_Finite] | tuple[_Finite, _Finite, _Finite] = (0.485, 0.456, 0.406)
    std: tuple[_Positive] | tuple[_Positive, _Positive, _Positive] = (0.229, 0.224, 0.225)
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    # The share of the shorter side that the central square covers.
    crop: float = Field(default=0.875, ge=0.1, le=1)
    # Whether that share of each side is squeezed into the square, which changes the image's proportions.
    squeeze: bool = False
    bgr: bool = False

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """From N×3×H×W RGB values in [0, 1] to the model's input."""
        return Pixels(self, pixels.device)(pixels * 255).to(pixels.dtype)


class Pixels:
    """Turns N×C×H×W values from 0 to 255 into a model's inputs, on its device and in its memory format."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        device: torch.device | str = "cpu",
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        # Made once: a captured training step can't copy them to the device.
        mean, std, self.luma = (
            torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (preprocessing.mean, preprocessing.std, (0.299, 0.587, 0.114))
        )
        self.scale, self.shift, self.bgr, self.layout = (
            1 / (255 * std),
            -mean / std,
            preprocessing.bgr,
            layout,
        )

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        floats = images.to(self.scale.device, non_blocking=True).float()
        if len(self.scale) < floats.shape[1]:
            floats = (floats * self.luma).sum(1, keepdim=True)
        floats = floats.flip(1) if self.bgr else floats
        return (floats * self.scale).add_(self.shift).contiguous(memory_format=self.layout)


def preprocessing_of(model: nn.Module, folder: Path | None = None) -> Preprocessing | None:
    """The preprocessing that the model or its folder states, if any.

    A model of the user's own can state it as timm's do, in an attribute `pretrained_cfg`.
    """
    with refusing(ConfigError, "can't use the model's preprocessing settings"):
        if is_from(model, "transformers") and folder and (folder / "preprocessor_config.json").is_file():
            return _of_processor(folder)
        if settings := getattr(model, "pretrained_cfg", None):
            return _of_timm(dict(settings))
        return _of_torchvision(model) if is_from(model, "torchvision") else None


def _of_timm(settings: dict[str, Any]) -> Preprocessing:
    channels, height, _ = settings.get("input_size", (3, 224, 224))
    stated: dict[str, Any] = {
        key: settings[key] for key in ("mean", "std", "interpolation") if key in settings
    }
    if channels == 1:
        stated = {"mean": (0.449,), "std": (0.226,)} | stated
    crop, squeeze = min(settings.get("crop_pct") or 0.875, 1), settings.get("crop_mode") == "squash"
    return Preprocessing(size=height, crop=crop, squeeze=squeeze, **stated)


def _of_torchvision(model: nn.Module) -> Preprocessing | None:
    from torchvision.models import get_model_weights

    history = history_of(model)
    architecture = (history and history.architecture) or suggest_architecture(model)
    weights = architecture and getattr(get_model_weights(architecture.name), "DEFAULT", None)
    transform = weights.transforms() if weights else None
    if transform is None or not hasattr(transform, "crop_size"):
        return None
    return Preprocessing(
        size=transform.crop_size[0],
        mean=transform.mean,
        std=transform.std,
        interpolation=transform.interpolation.value,
        crop=min(transform.crop_size[0] / transform.resize_size[0], 1),
    )


def _of_processor(folder: Path) -> Preprocessing:
    """Processors rescale, offset and reorder in many ways, so the map is read off two plain images."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    plain = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(images=plain, return_tensors="pt")["pixel_values"].double()
    size = pixels.shape[-1]
    black, white, red = pixels[..., pixels.shape[-2] // 2, size // 2]
    std = 1 / (white - black)
    sides = {key: value for key, value in dict(processor.size).items() if value}
    crop, squeeze = size / sides.get("shortest_edge", sides.get("width", size)), "width" in sides
    if stated := getattr(processor, "crop_pct", None):
        # ConvNeXt's processor squeezes from 384 pixels on.
        crop, squeeze = (stated, False) if size < 384 else (1, True)
    resample = getattr(processor, "resample", None)
    value = getattr(resample, "value", 2 if resample is None else resample)
    return Preprocessing(
        size=size,
        mean=(-black * std).round(decimals=5).tolist(),
        std=std.round(decimals=5).tolist(),
        interpolation=value if isinstance(value, str) else Image.Resampling(value).name.lower(),  # type: ignore[arg-type]
        crop=min(crop, 1),
        squeeze=squeeze,
        bgr=len(red) == 3 and bool(red[0] == black[0]),
    )
