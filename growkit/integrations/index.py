"""Recognise torchvision and timm models by their keys and shapes.

index.json is written by tools/make_index.py. It lists *forms*: the tensor axes that follow the number of
classes and of input channels. Under each form, a digest of all other shapes leads to the models that have
them, in sets that would get the same plan.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import torch

from growkit.integrations import torchvision

State = Mapping[str, torch.Tensor]


class Match(NamedTuple):
    library: str
    name: str
    options: dict[str, Any]
    # Matches with the same number get the same plan.
    plan: tuple[int, int]


def digest(state: State, classes: Mapping[str, int], inputs: Mapping[str, int]) -> str:
    shapes = sorted(
        (key, [size for axis, size in enumerate(tensor.shape) if axis != inputs.get(key)])
        for key, tensor in state.items()
        if key not in classes and not key.endswith("num_batches_tracked")
    )
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]


@cache
def _forms() -> list[dict[str, Any]]:
    return json.loads(resources.files(__package__).joinpath("index.json").read_text())


def _size(state: State, axes: Mapping[str, int]) -> int | None:
    return next(
        (state[key].shape[axis] for key, axis in axes.items() if key in state and state[key].ndim > axis),
        None,
    )


def _options(form: dict[str, Any], label: str, state: State) -> dict[str, Any]:
    options: dict[str, Any] = {"num_classes": _size(state, form["classes"]) or 0}
    if (channels := _size(state, form["inputs"])) not in (None, 3):
        options["in_chans"] = channels
    library, _, name = label.partition(":")
    if library == "torchvision":
        options |= torchvision.options_for(name, state, "in_chans" not in options)
    return options


def matches(state: State) -> list[Match]:
    """The models that have these keys and shapes; torchvision's first, and short names before long ones."""
    found: dict[str, Match] = {}
    for place, form in enumerate(_forms()):
        if all(key in state for key in form["inputs"]):
            for plan, labels in enumerate(
                form["models"].get(digest(state, form["classes"], form["inputs"]), ())
            ):
                for label in labels:
                    library, _, name = label.partition(":")
                    found.setdefault(label, Match(library, name, _options(form, label, state), (place, plan)))
    # Only timm can build a model without its head, and a form's head has to be there whole or not at all.
    whole = [m for m in found.values() if m.library == "timm" or m.options["num_classes"]]
    headed = [m for m in whole if m.options["num_classes"]]
    return sorted(headed or whole, key=lambda m: (m.library != "torchvision", len(m.name), m.name))


def _forms_of(label: str) -> Iterator[dict[str, Any]]:
    label = label.partition(".")[0]
    return (
        form
        for form in _forms()
        if any(label in labels for sets in form["models"].values() for labels in sets)
    )


def knows(label: str) -> bool:
    return any(_forms_of(label))


def options_for(label: str, state: State) -> dict[str, Any]:
    """The number of classes and so on that these weights ask of the model `library:name`."""
    for form in _forms_of(label):
        if _size(state, form["inputs"]) or _size(state, form["classes"]):
            options = _options(form, label, state)
            return options if options["num_classes"] or label.startswith("timm:") else {}
    return {}
