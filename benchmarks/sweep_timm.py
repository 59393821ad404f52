"""The smallest model of each timm family, as listed in timm_models.txt."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import sweep
import timm
import torch
from checks import randomise

MODELS = dict(
    line.split()[::-1] for line in Path(__file__).with_name("timm_models.txt").read_text().splitlines()
)


def small(name: str) -> tuple[Any, torch.Tensor]:
    """With small images, where the model allows them; widths are the real ones."""
    settings = timm.get_pretrained_cfg(name)
    channels, *sides = settings.input_size
    for side in (96, 98, 128, 126, 144):
        with suppress(Exception), torch.no_grad():
            model = timm.create_model(name, **{"img_size": side} if settings.fixed_input_size else {}).eval()
            model(inputs := torch.randn(2, channels, side, side))
            return model, inputs
    return timm.create_model(name).eval(), torch.randn(2, channels, *sides)


def one(name: str) -> sweep.Row:
    model, inputs = small(name)
    return {"family": MODELS[name], **sweep.measure(randomise(model, inputs), inputs)}


if __name__ == "__main__":
    sweep.main("timm", list(MODELS), one)
