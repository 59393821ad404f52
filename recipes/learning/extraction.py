"""Run a lesson's images through the backbone, in the fastest way that gives the same features."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from growkit.recipes.images.preprocessing import Pixels, Preprocessing
from growkit.recipes.learning.features import Features
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.networks import takes_channels_last

from growkit.errors import Attempt

# The most that bfloat16 may change the features, relative to their size.
_BFLOAT16_ERROR = 0.03


class Examples(NamedTuple):
    """The labelled images of one lesson, which are read a few at a time."""

    labels: torch.Tensor
    # A hash of each image.
    keys: torch.Tensor
    # From rows to their images as bytes, and the rows that those are: an unreadable image is left out.
    read: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def batch_size(side: int) -> int:
    """The images that fit the processor's cache, and the memory that training a large model takes."""
    return min(max(400_000 // side**2, 2), 64)


@torch.no_grad()
def extract(
    features: Features, examples: Examples, rows: torch.Tensor, preprocessing: Preprocessing, machine: Machine
) -> tuple[torch.Tensor, torch.Tensor]:
    """The features of those rows that can be read, on the CPU, and which rows those are."""
    pixels = Pixels(preprocessing, machine.device, machine.layout)
    read = (examples.read(part) for part in rows.split(batch_size(preprocessing.size)))
    with machine.autocast():
        parts = [(features(pixels(images)).float().cpu(), part) for images, part in read if len(part)]
    found, kept = map(torch.cat, zip(*parts or [(torch.zeros(0), rows[:0])], strict=True))
    return found, kept


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it; emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = capabilities.get("avx512_bf16", False)
    return device.type == "cpu" and has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512"


@torch.no_grad()
def fastest_machine(features: Features, example: torch.Tensor, device: torch.device) -> Machine:
    """Choose bfloat16 and channels-last where this model gives the same features with them."""
    expected = features.to(device)(example)
    layouts = [torch.channels_last] * takes_channels_last(features, device) + [torch.contiguous_format]
    for bfloat16, layout in product([True] * _has_bfloat16(device) + [False], layouts):
        with Attempt(f"running with {(machine := Machine(device, bfloat16, layout))}"), machine.autocast():
            found = features(example.contiguous(memory_format=layout))
            if (found - expected).norm() <= _BFLOAT16_ERROR * expected.norm():
                return machine
    return Machine(device)
