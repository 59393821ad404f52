"""Example inputs: calling a model with them, varying them, and listing what comes back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from growkit.errors import RequestError
from growkit.integrations.transformers import is_transformers, results_in


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):
        return value._replace(data=change(value.data))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(item, change) for item in value))
    if type(value) in (tuple, list):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(inputs: Any) -> Example:
        if isinstance(inputs, Example):
            return inputs
        if isinstance(inputs, torch.Tensor | PackedSequence):
            return Example((inputs,), {})
        if isinstance(inputs, Mapping):
            return Example((), dict(inputs))
        if isinstance(inputs, tuple | list):
            example = Example(tuple(inputs), {})
            if example.tensors():
                return example
        raise RequestError(
            "example_inputs must be a tensor, a tuple of positional arguments or a dict of keyword "
            f"arguments, with a tensor in it; got {inputs!r:.60}"
        )

    def map(self, change: Callable[[torch.Tensor], Any]) -> Example:
        return Example(map_tensors(self.args, change), map_tensors(self.kwargs, change))

    def tensors(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        self.map(found.append)
        return found

    def to(self, dtype: torch.dtype) -> Example:
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def cloned(self) -> Example:
        """A copy for one call, since a model may write into its inputs."""
        return self.map(lambda tensor: tensor.detach().clone())

    def fresh(self, seed: int = 0) -> Example:
        """Other inputs of the same shapes and ranges."""
        generator = torch.Generator().manual_seed(seed)
        return self.map(lambda tensor: _vary(tensor, generator))

    def call(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def run(self, model: nn.Module, mode: Any = None) -> list[torch.Tensor]:
        inputs = self.cloned()
        with mode or nullcontext():
            result = inputs.call(model)
        return list(output_tensors(result))


def _vary(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        # Only the values already there are known to be valid ids; vectors are often sorted lengths.
        return tensor.roll(1, -1) if tensor.ndim > 1 and tensor.dtype != torch.bool else tensor
    if tensor.numel() < 2 or not tensor.isfinite().all():
        return tensor
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32).to(tensor)
    return tensor.mean() + noise * (tensor.std() or 1.0)


def output_tensors(output: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    """The tensors that make up a model's result, which growth must leave as they are."""
    if isinstance(output, torch.Tensor):
        yield output
        return
    items: Any = ()
    if isinstance(output, Mapping):
        items = results_in(output) if is_transformers(output) else output.values()
    elif isinstance(output, tuple | list):
        items = output
    elif not isinstance(output, nn.Module | type) and not is_transformers(output):
        items = getattr(output, "__dict__", {}).values()
    for item in items if depth else ():
        yield from output_tensors(item, depth - 1)
