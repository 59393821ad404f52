"""What the methods that store images share: a reservoir sample of all training steps' images."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from growkit.recipes.config.shared import Config, setting
from growkit.recipes.errors import ConfigError
from growkit.recipes.training.method import Batches, Method, Setup

from growkit.sparse.state import State


class ReplaySettings(Config):
    buffer_size: int = setting(200, "ER and DER++: the images that are stored.", low=1, high=10**6)

    def conflicts(self) -> dict[str, Any]:
        message = "a replay step can't be captured: its buffer fills as it goes"
        replays = self.method in ("er", "der++")
        return super().conflicts() | {
            message: self.capture and replays,
            "stored images are of earlier classes, so head must be all or seen": self.head == "own"
            and replays,
        }


class Replaying(Method):
    Settings: ClassVar[type[Config]] = ReplaySettings
    stored = ("buffer",)
    buffer: State

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        """The plain SGD and constant rate of the DER++ paper."""
        return {
            "lr": 0.03,
            "schedule": "constant",
            **({"momentum": 0.0} if config.optimizer == "sgd" else {}),
        }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.machine.world > 1:
            raise ConfigError(f"{self.name} keeps one buffer, and runs in one process")
        self.seen = 0

    def recall(self, count: int) -> tuple[torch.Tensor, State]:
        """Stored images, augmented anew, with what was stored beside them."""
        rows = torch.randperm(len(self.buffer["images"]))[:count].to(self.images.device)
        drawn = {key: tensor[rows] for key, tensor in self.buffer.items()}
        return self.inputs(drawn["images"]), drawn

    def remember(self, **beside: torch.Tensor) -> None:
        """Offer the batch to the buffer, where each image ever seen has the same chance (Vitter's R)."""
        size, batch = self.config.buffer_size, {"images": self.images, **beside}
        room = max(0, size - self.seen)
        if room:
            self.buffer = {k: torch.cat([self.buffer.get(k, t[:0]), t[:room]]) for k, t in batch.items()}
        numbers = self.seen + 1 + torch.arange(len(self.images))
        slots = (torch.rand(len(numbers), dtype=torch.float64) * numbers).long().tolist()
        # Of two images for one slot, the later one stays.
        chosen = {slot: row for row, slot in enumerate(slots) if row >= room and slot < size}
        for key, tensor in batch.items() if chosen else ():
            self.buffer[key][list(chosen)] = tensor[list(chosen.values())]
        self.seen += len(numbers)

    def extra_results(self, tests: Callable[[int], Batches]) -> dict[str, Any]:
        return {"stored_images": len(self.buffer["images"])}

    def state(self) -> tuple[State, dict[str, Any]]:
        return super().state()[0], {"seen": self.seen}

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        super().load_state(extras, notes)
        self.seen = int(notes["seen"])
