"""From bytes to a model's inputs, on its device."""

import torch
from growkit.recipes.images.preprocessing import Preprocessing
from growkit.recipes.scenarios.start import Start

_MEANS_AND_SPREADS = {
    "signed": ((0.5,), (0.5,)),
    "mnist": ((0.1307,), (0.3081,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


class Pixels:
    """Grey images get three channels where the scaling has three, and colour ones one for a grey model."""

    def __init__(
        self, scaling: str, start: Start, device: torch.device | str = "cpu", channels_last: bool = False
    ) -> None:
        own = start.preprocessing if scaling == "model" else None
        usual = _MEANS_AND_SPREADS.get(scaling, _MEANS_AND_SPREADS["imagenet"])
        self.mean, self.std = (own.mean, own.std) if own else usual
        mean, spread, luma = (
            torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (self.mean, self.std, (0.299, 0.587, 0.114))
        )
        self.scale, self.shift = 1 / (255 * spread), -mean / spread
        self.luma, self.bgr = luma if own and len(own.mean) == 1 else None, bool(own and own.bgr)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        floats = images.to(self.scale.device, non_blocking=True).float()
        if self.luma is not None and floats.shape[1] == 3:
            floats = (floats * self.luma).sum(1, keepdim=True)
        floats = floats.flip(1) if self.bgr else floats
        return (floats * self.scale).add_(self.shift).contiguous(memory_format=self.layout)

    def preprocessing(self, inputs: torch.Tensor) -> Preprocessing:
        """How an image file becomes one of these inputs."""
        mean, std = (values * (inputs.shape[1] // len(values)) for values in (self.mean, self.std))
        return Preprocessing.model_construct(
            size=inputs.shape[-1],
            mean=mean,
            std=std,
            crop=1.0,
            squeeze=True,
            bgr=self.bgr,
        )
