"""Stored things that are more than a network. Each has an entry in the notes, and a reader under its key."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import nn

from growkit.store.metadata import Tensors

# A reader gets the network, the extra tensors and the notes.
READERS: dict[str, Callable[[nn.Module, Tensors, dict[str, Any]], nn.Module]] = {}


def _classifier(network: nn.Module, extras: Tensors, notes: dict[str, Any]) -> nn.Module:
    """The recipes stand above this package, so their reader is imported when a file asks for it."""
    return import_module("growkit.recipes.learning.storage").restore(network, extras, notes)


READERS["classifier"] = _classifier


def kind_in(notes: dict[str, Any]) -> str | None:
    return next((kind for kind in READERS if kind in notes), None)
