"""How a pretrained model wants its images: the size, the crop and the normalisation."""

from pathlib import Path
from typing import Annotated, Literal

import torch
from growkit.recipes.errors import ConfigError
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from growkit.errors import refusing
from growkit.integrations import image_settings
from growkit.integrations.libraries import is_from
from growkit.pipeline.history import history_of
from growkit.pipeline.recognition import suggest_architecture

MAX_SIZE = 2048
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Preprocessing(BaseModel):
    """How an image becomes a model's input. The defaults are ImageNet's."""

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
    # For images of more than 8 bits, the values that become black and white. "image" finds them in each
    # image; "type" takes 0 and 65,535, or 1 for floats, as the files that were stored without this entry do.
    levels: tuple[_Finite, _Finite] | Literal["image", "type"] = "type"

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
        stated = None
        if is_from(model, "transformers") and folder and image_settings.has_processor(folder):
            stated = image_settings.of_processor(folder)
        elif getattr(model, "pretrained_cfg", None):
            stated = image_settings.of_timm(model)
        elif is_from(model, "torchvision"):
            architecture = getattr(history_of(model), "architecture", None) or suggest_architecture(model)
            stated = image_settings.of_torchvision(architecture.name) if architecture else None
        return Preprocessing(**stated) if stated else None
