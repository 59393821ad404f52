"""What a model computes, and how far a grown one is from that."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.tensors import grow_tensor, old_part
from growkit.errors import Attempt, VerificationError
from growkit.plan.resizing import Resizing
from growkit.trace.example import Example
from growkit.trace.operations import operation_name
from growkit.trace.recorder import set_training
from growkit.trace.restore import restoring
from growkit.trace.tensors import count_parameters
from growkit.verify.precision import full_precision

# From this many parameters on, each pass takes many seconds.
_ONE_CASE_FROM = 10**9


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "dropout" in operation_name(func) else func(*args, **(kwargs or {}))


def run(
    model: nn.Module, example: Example, train_modules: Sequence[str] = (), mode: Any = None
) -> list[torch.Tensor]:
    """The outputs in eval mode and then, if auxiliary heads need it, with some modules in train mode."""
    with restoring(model), full_precision():
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        outputs = example.run(model, mode)
        if train_modules:
            set_training(model, train_modules)
            with _NoDropout():
                outputs += example.run(model, mode)
        return outputs


def difference(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> float:
    """The largest difference between outputs, each relative to the largest magnitude of the old one."""
    if [tensor.shape for tensor in old] != [tensor.shape for tensor in new]:
        return math.inf
    worst = 0.0
    for a, b in zip(old, new, strict=True):
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        # Masked logits are -inf or the dtype's minimum, and say nothing about scale.
        scale = a[a.abs() < 1e30].abs().max().item() if (a.abs() < 1e30).any() else 1.0
        errors = torch.where(a == b, 0.0, (a - b).abs().nan_to_num(math.inf, math.inf))
        worst = max(worst, errors.max().item() / (scale or 1.0) if errors.numel() else 0.0)
    return worst


def widen_example(example: Example, step: Resizing) -> Example:
    """The example with noise in any new input channels."""
    if not step.inputs:
        return example
    places = iter(range(len(example.tensors())))

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        growth = step.inputs.get(next(places))
        return grow_tensor("input", {"input": tensor}, growth, step) if growth else tensor

    return example.map(widened)


def old_outputs(outputs: Sequence[torch.Tensor], step: Resizing) -> list[torch.Tensor]:
    grown = step.outputs
    return [
        old_part(tensor, grown[index]) if index in grown else tensor for index, tensor in enumerate(outputs)
    ]


class Reference:
    """What the original model computes, on the example and on fresh inputs."""

    def __init__(self, model: nn.Module, example: Example, train_modules: Sequence[str] = ()) -> None:
        self.train_modules = train_modules
        self.cases = [(example, run(model, example, train_modules))]
        if any(tensor.isnan().any() for tensor in self.cases[0][1]):
            raise VerificationError("the original model's output has NaN in it, so growth can't be checked")
        if not any(tensor.numel() for tensor in self.cases[0][1]):
            raise VerificationError("the model's output is empty on this example, so growth can't be checked")
        # Not every model accepts noise: boxes, for one, must be well formed.
        with Attempt("the original model on fresh inputs"):
            if count_parameters(model) < _ONE_CASE_FROM:
                outputs = run(model, fresh := example.fresh(), train_modules)
                if not any(tensor.isnan().any() for tensor in outputs):
                    self.cases.append((fresh, outputs))
        # A constant example, such as zeros, shows nothing of what a row does.
        if any(t.is_floating_point() and t.numel() > 1 and not t.std() for t in example.tensors()):
            self.cases.reverse()

    def difference(
        self, grown: nn.Module, steps: Sequence[Resizing], calibrator: Any = None, cases: int | None = None
    ) -> float:
        """The `calibrator` watches the first case."""
        worst = 0.0
        for index, (example, expected) in enumerate(self.cases[:cases]):
            for step in steps:
                example = widen_example(example, step)
            outputs = run(grown, example, self.train_modules, None if index else calibrator)
            for step in reversed(steps):
                outputs = old_outputs(outputs, step)
            worst = max(worst, difference(expected, outputs))
        return worst
