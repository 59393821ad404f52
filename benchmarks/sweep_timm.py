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


def small_input(model: Any) -> torch.Tensor:
    channels, *sides = model.pretrained_cfg["input_size"]
    for side in (128, 126, 144):
        with suppress(Exception), torch.no_grad():
            model(inputs := torch.randn(2, channels, side, side))
            return inputs
    return torch.randn(2, channels, *sides)


def one(name: str) -> sweep.Row:
    model = timm.create_model(name).eval()
    inputs = small_input(model)
    return {"family": MODELS[name], **sweep.measure(randomise(model, inputs), inputs)}


if __name__ == "__main__":
    sweep.main("timm", list(MODELS), one)
