"""Examples as JSON: the shapes of their tensors, not the values. A file that has them is not trusted."""

import math
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.limits import MAX_INPUT_ENTRIES
from growkit.trace.example import Example

_MOST = 32


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_describe(item) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: _describe(item) for key, item in value.items()}}
    if type(value) in (int, float, bool, str, type(None)):
        return value
    raise TypeError


def _outline(value: Any) -> Any:
    """A description without its shapes."""
    if isinstance(value, dict):
        return [(key, _outline(item)) for key, item in value.items() if key != "shape"]
    return [_outline(item) for item in value] if isinstance(value, list) else value


def describe_examples(examples: Iterable[Example], earlier: Iterable[Any] = ()) -> list[Any]:
    """One for each way of calling. Those with objects of the user's own classes in them are left out."""
    described = []
    for example in examples:
        with suppress(TypeError):
            described.append(
                {
                    "method": example.method,
                    "args": _describe(example.args),
                    "kwargs": _describe(example.kwargs),
                }
            )
    found: dict[str, Any] = {}
    for entry in (*described, *earlier):
        found.setdefault(repr(_outline(entry)), entry)
    return list(found.values())[:_MOST]


def make_examples(described: Iterable[Any], model: nn.Module) -> list[Example]:
    """Those that make sense for this model, with noise in their tensors."""
    examples = []
    for entry in list(described)[:_MOST]:
        with Attempt("making a stored example"):
            maker = _Maker(next(model.parameters()), takes_text=entry["method"] == "forward")
            example = Example(maker.make(entry["args"]), maker.make(entry["kwargs"]), method=entry["method"])
            # A file may name a computation. With no tensor, or with text, a method could be `save("path")`.
            owner, _, name = example.method.rpartition(".")
            is_public = name[0] != "_" and (name == "forward" or not hasattr(nn.Module, name))
            if is_public and example.tensors() and callable(attrgetter(name)(model.get_submodule(owner))):
                examples.append(example)
    return examples


class _Maker:
    def __init__(self, weight: torch.Tensor, takes_text: bool) -> None:
        self.weight, self.takes_text = weight, takes_text
        self.generator, self.room = torch.Generator().manual_seed(0), MAX_INPUT_ENTRIES

    def make(self, value: Any) -> Any:
        if isinstance(value, list) or (isinstance(value, str) and not self.takes_text):
            raise TypeError(f"{value!r:.40} is not an argument that a file may give")
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: self.make(item) for key, item in value["dict"].items()}
        if "shape" not in value:
            return (
                tuple(map(self.make, value["tuple"]))
                if "tuple" in value
                else list(map(self.make, value["list"]))
            )
        self.room -= math.prod(max(1, size) for size in value["shape"])
        if self.room < 0:
            raise ValueError("the stored example is too large")
        noise, dtype = torch.randn(value["shape"], generator=self.generator), getattr(torch, value["dtype"])
        # Zero and one are valid as token ids and as mask entries alike.
        return noise.to(self.weight) if dtype.is_floating_point else (noise > 0).to(self.weight.device, dtype)
