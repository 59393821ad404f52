"""The smallest model of each timm family, as listed in timm_models.txt."""

from pathlib import Path

import sweep
import timm
import torch
from checks import randomise

MODELS = dict(
    line.split()[::-1] for line in Path(__file__).with_name("timm_models.txt").read_text().splitlines()
)


def one(name: str) -> sweep.Row:
    model = timm.create_model(name).eval()
    channels, *sides = model.pretrained_cfg["input_size"]
    inputs = torch.randn(2, channels, 128, 128)
    try:
        with torch.no_grad():
            model(inputs)
    except Exception:
        inputs = torch.randn(2, channels, *sides)
    return {"family": MODELS[name], **sweep.measure(randomise(model, inputs), inputs)}


if __name__ == "__main__":
    sweep.main("timm", list(MODELS), one)
