"""Example inputs: one call of a model, or several."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from growkit.errors import RequestError
from growkit.trace.containers import map_tensors, output_tensors

Change = Callable[[torch.Tensor], Any]


@dataclass(frozen=True, init=False, eq=False)
class Example:
    """One way to call a model. Growth keeps the result of each, and the shapes of its inputs.

    Args:
        inputs: One argument, a tuple of positional arguments or a dict of keyword arguments.
        kwargs: Keyword arguments, beside positional ones.
        method: What to call in place of the model: a method or a submodule, such as "vae.decode".
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str

    def __init__(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, *, method: str = "forward"
    ) -> None:
        if not isinstance(method, str) or not isinstance(kwargs or {}, Mapping):
            raise RequestError(
                "an Example takes its inputs, a dict of keyword arguments, and a method's name"
            )
        if isinstance(inputs, Mapping):
            inputs, kwargs = (), {**inputs, **(kwargs or {})}
        is_several = type(inputs) in (tuple, list) or (
            isinstance(inputs, tuple) and type(inputs) is not PackedSequence
        )
        vars(self).update(
            args=tuple(inputs) if is_several else (inputs,), kwargs=dict(kwargs or {}), method=method
        )

    @staticmethod
    def of(inputs: Any) -> Example:
        if isinstance(inputs, Example):
            return inputs
        if (example := Example(inputs)).tensors():
            return example
        raise RequestError(
            "example_inputs must be a tensor, a tuple of positional arguments or a dict of keyword "
            f"arguments, with a tensor in it, or a list of growkit.Example; got {inputs!r:.60}"
        )

    def map(self, change: Change) -> Example:
        return Example(map_tensors(self.args, change), map_tensors(self.kwargs, change), method=self.method)

    def tensors(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        self.map(lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return found

    def to(self, dtype: torch.dtype) -> Example:
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def cloned(self) -> Example:
        """Return a copy for one call, since a model may write into its inputs."""
        return self.map(lambda tensor: tensor.detach().clone())

    def fresh(self, seed: int = 0) -> Example:
        """Return other inputs of the same shapes and ranges."""
        generator = torch.Generator().manual_seed(seed)
        return self.map(lambda tensor: _vary(tensor, generator))

    def call(self, model: Callable[..., Any]) -> Any:
        function = model if self.method == "forward" else attrgetter(self.method)(model)
        return function(*self.args, **self.kwargs)

    def run(self, model: nn.Module) -> list[torch.Tensor]:
        return list(output_tensors(self.cloned().call(model)))


class Examples(tuple[Example, ...]):
    """The examples that the user gave. Only the first one's inputs and outputs may grow."""

    @classmethod
    def of(cls, inputs: Any) -> Self:
        if isinstance(inputs, cls):
            return inputs
        given = [isinstance(item, Example) for item in inputs] if isinstance(inputs, tuple | list) else []
        if any(given) and not all(given):
            raise RequestError(
                "example_inputs mixes growkit.Example with other things; wrap each call in one"
            )
        return cls(inputs if any(given) else [Example.of(inputs)])

    def map(self, change: Change) -> Examples:
        return Examples(example.map(change) for example in self)


def _vary(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        # Only the values already there are known to be valid ids; vectors are often sorted lengths.
        return tensor.roll(1, -1) if tensor.ndim > 1 and tensor.dtype != torch.bool else tensor
    if tensor.numel() < 2 or not tensor.isfinite().all():
        return tensor
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32).to(tensor)
    return tensor.mean() + noise * (tensor.std() or 1.0)
