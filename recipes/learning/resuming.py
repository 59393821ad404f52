"""Keep a lesson in progress beside its output, so that the same command goes on after a kill."""

import hashlib
import time
from pathlib import Path

import torch
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.lesson import Position
from growkit.recipes.learning.opening import UNFINISHED, write
from growkit.recipes.learning.storage import restore
from torch import nn

from growkit.errors import Attempt
from growkit.sources.loading import load_into, read_extras

SECONDS_BETWEEN_SAVES = 30.0


def fingerprint(model: nn.Module, *settings: object) -> str:
    """Of all that a lesson's result depends on."""
    digest = hashlib.sha256(ascii(settings).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Unfinished:
    def __init__(self, out: Path, fingerprint: str) -> None:
        name = hashlib.sha256(out.name.encode(errors="replace")).hexdigest()[:12]
        self.path, self.fingerprint = out.with_name(f".growkit-{name}.unfinished.safetensors"), fingerprint
        self.saved = time.monotonic()

    def resume(self, backbone: nn.Module) -> tuple[Classifier, Position, dict[str, str], list[str]] | None:
        """With the skipped images and the notes, if this lesson was begun. `backbone` is then taken over."""
        if not self.path.exists():
            return None
        with Attempt(f"resuming from {self.path}"):
            extras, notes = read_extras(self.path)
            state = notes[UNFINISHED]
            if state["fingerprint"] == self.fingerprint:
                prefix = f"{UNFINISHED}/"
                adaptation = {
                    key.removeprefix(prefix): t for key, t in extras.items() if key.startswith(prefix)
                }
                position = Position(state["must_adapt"], adaptation, state["images"])
                load_into(backbone, self.path)
                return restore(backbone, extras, notes), position, state["skipped"], state["notes"]
        return None

    def save_now_and_then(
        self, classifier: Classifier, position: Position, skipped: dict[str, str], notes: list[str]
    ) -> None:
        if time.monotonic() - self.saved >= SECONDS_BETWEEN_SAVES:
            state = {
                "must_adapt": position.must_adapt,
                "images": position.images,
                "skipped": skipped,
                "notes": notes,
            }
            extras = {f"{UNFINISHED}/{name}": tensor for name, tensor in position.adaptation.items()}
            write(classifier, self.path, extras, {UNFINISHED: {"fingerprint": self.fingerprint, **state}})
            self.saved = time.monotonic()
