"""Keep a lesson in progress beside its output, so that the same command goes on after a kill."""

import hashlib
import time
from pathlib import Path

import torch
from growkit.recipes.checksums import checksum
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.lesson import Position
from growkit.recipes.learning.storage import restore
from growkit.recipes.opening import UNFINISHED
from torch import nn

from growkit.errors import Attempt
from growkit.sources.loading import load_into, read_extras
from growkit.sources.saving import write_checkpoint
from growkit.sparse.state import section

SECONDS_BETWEEN_SAVES = 30.0


class Unfinished:
    def __init__(self, out: Path, start: nn.Module, settings: object) -> None:
        """Place the lesson's state. One that is there counts only with this `start` and `settings`."""
        name = hashlib.sha256(out.name.encode(errors="replace")).hexdigest()[:12]
        self.path, self.saved = out.with_name(f".growkit-{name}.unfinished.safetensors"), time.monotonic()
        self.fingerprint = hashlib.sha256(
            ascii((settings, checksum(start.state_dict().values()))).encode()
        ).hexdigest()

    def resume(self, backbone: nn.Module) -> tuple[Classifier, Position] | None:
        """Load the lesson into `backbone`, if it was begun."""
        with Attempt(f"resuming from {self.path}"):
            extras, notes = read_extras(self.path)
            if notes[UNFINISHED].pop("fingerprint") == self.fingerprint:
                position = Position(
                    adaptation=section(extras, UNFINISHED, torch.device("cpu")), **notes[UNFINISHED]
                )
                load_into(backbone, self.path)
                return restore(backbone, extras, notes), position
        return None

    def save_now_and_then(self, classifier: Classifier, position: Position) -> None:
        if time.monotonic() - self.saved >= SECONDS_BETWEEN_SAVES:
            backbone, extras, stored = classifier.checkpoint_parts()
            state = stored[UNFINISHED] = {"fingerprint": self.fingerprint, **vars(position)}
            extras |= {f"{UNFINISHED}/{name}": tensor for name, tensor in state.pop("adaptation").items()}
            write_checkpoint(backbone, self.path, extras, stored)
            self.saved = time.monotonic()
