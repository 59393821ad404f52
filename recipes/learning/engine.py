"""How a lesson runs its backbone: on which device, in which precision and memory format."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from growkit.recipes.learning.features import Features
from growkit.recipes.training.networks import takes_channels_last

from growkit.errors import Attempt

# The most that bfloat16 may change the features, relative to their size.
_BFLOAT16_ERROR = 0.03


def batch_size(side: int) -> int:
    """Small enough for the processor's cache, and for the memory that training a large model takes."""
    return min(max(400_000 // side**2, 2), 64)


@dataclass(frozen=True)
class Engine:
    device: torch.device
    bfloat16: bool = False
    channels_last: bool = False

    def place(self, inputs: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return inputs.to(self.device).contiguous(memory_format=layout)

    def autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @torch.no_grad()
    def run(self, features: Features, inputs: torch.Tensor) -> torch.Tensor:
        with self.autocast():
            parts = inputs.split(batch_size(inputs.shape[-1]))
            return torch.cat([features(self.place(part)).float() for part in parts]).cpu()


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware; emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_instructions = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get(
        "avx512_bf16", False
    )
    return device.type == "cpu" and has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fastest_engine(features: Features, example: torch.Tensor, device: torch.device) -> Engine:
    """Each shortcut is taken only if this model gives the same features with it."""
    plain = Engine(device)
    expected = plain.run(features.to(device), example)
    may_reorder = takes_channels_last(features, device)
    for bfloat16 in (True, False) if _has_bfloat16(device) else (False,):
        for channels_last in (True, False) if may_reorder else (False,):
            engine = Engine(device, bfloat16, channels_last)
            with Attempt(f"running with {engine}"):
                if (engine.run(features, example) - expected).norm() <= _BFLOAT16_ERROR * expected.norm():
                    return engine
    return plain
