"""Examples as JSON: their shapes and options, and none of their data. A stored one is not trusted."""

import math
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, RequestError
from growkit.limits import MAX_INPUT_ENTRIES
from growkit.pipeline.example_data import DataRemover
from growkit.trace.example import Example

_MOST = 32


def describe_tensor(shape: Iterable[int], is_float: bool = True) -> dict[str, Any]:
    return {"shape": list(shape), "dtype": "float32" if is_float else "int64"}


def describe_call(args: list[Any], kwargs: dict[str, Any] | None = None, method: str = "forward") -> Any:
    """Put the descriptions of arguments together to that of an example."""
    return {"method": method, "args": {"tuple": args}, "kwargs": {"dict": kwargs or {}}}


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


def describe_examples(examples: Iterable[Example], earlier: Iterable[Any], model: nn.Module) -> list[Any]:
    """Describe one example for each way of calling. Those with objects of other classes are left out."""
    described = []
    for example in examples:
        with suppress(TypeError):
            args, kwargs = _describe(example.args)["tuple"], _describe(example.kwargs)["dict"]
            described.append(describe_call(args, kwargs, example.method))
    found: dict[str, Any] = {}
    for entry in filter(None, map(DataRemover(model).clean, (*described, *earlier))):
        found.setdefault(repr(_outline(entry)), entry)
    return list(found.values())[:_MOST]


def make_example(entry: Any, model: nn.Module) -> Example:
    """Make the example that `entry` describes, with noise in its tensors, on the model's device."""
    maker = _Maker(next(model.parameters(), torch.empty(0)), takes_text=entry["method"] == "forward")
    return Example(maker.make(entry["args"]), maker.make(entry["kwargs"]), method=entry["method"])


def make_examples(described: Iterable[Any], model: nn.Module) -> list[Example]:
    """Make those of the stored examples that make sense for this model."""
    examples = []
    for entry in list(described)[:_MOST]:
        with Attempt("making a stored example"):
            example = make_example(entry, model)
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
            raise RequestError(
                f"the example input is past the limit of {MAX_INPUT_ENTRIES:,} numbers; "
                "give a smaller --input-shape"
            )
        noise, dtype = torch.randn(value["shape"], generator=self.generator), getattr(torch, value["dtype"])
        # Zero and one are valid as token ids and as mask entries alike.
        return noise.to(self.weight) if dtype.is_floating_point else (noise > 0).to(self.weight.device, dtype)
