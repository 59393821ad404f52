"""Stored things that are more than a network. Each has an entry in the notes, and a reader under its key."""

from collections.abc import Callable
from typing import Any

from torch import nn

from growkit.store.metadata import Tensors

# A reader gets the network, the extra tensors and the notes.
READERS: dict[str, Callable[[nn.Module, Tensors, dict[str, Any]], nn.Module]] = {}


def kind_in(notes: dict[str, Any]) -> str | None:
    return next((kind for kind in READERS if kind in notes), None)
