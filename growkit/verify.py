"""Step 5: run the old model and the grown one, and compare."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.apply.tensors import grow_tensor, old_part
from growkit.errors import VerificationError
from growkit.plan.steps import Step, Widen
from growkit.trace.borrow import borrowed, named_tensors, swap_tensors
from growkit.trace.example import Example
from growkit.trace.operations import operation_name
from growkit.trace.recorder import Trace, set_training

# Relative to the largest output. Real faults have been as small as 8e-4.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
HALF_TOLERANCE = 3e-2


def tolerance(trace: Trace) -> float:
    """That of the lowest precision in which the model computes anything from its inputs."""
    varying, found = set(), [TOLERANCES[torch.float64]]
    for node in trace.graph.nodes:
        if node.op == "placeholder" or any(source in varying for source in node.all_input_nodes):
            varying.add(node)
            if "dtype" in node.meta and node.meta["dtype"].is_floating_point:
                found.append(TOLERANCES.get(node.meta["dtype"], HALF_TOLERANCE))
    return max(found)


def promote(model: nn.Module, example: Example, dtype: torch.dtype = torch.float32) -> Example:
    """Raise a borrowed model, and its example, to at least this precision."""

    def raised(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.detach().to(torch.promote_types(tensor.dtype, dtype))
            if tensor.is_floating_point()
            else tensor
        )

    low = {
        n: t for n, t in named_tensors(model).items() if t.is_floating_point() and t.itemsize < dtype.itemsize
    }
    swap_tensors(model, {name: raised(tensor) for name, tensor in low.items()})
    return example.map(raised)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "dropout" in operation_name(func) else func(*args, **(kwargs or {}))


@contextmanager
def _full_precision() -> Iterator[None]:
    """CUDA convolutions default to TF32, whose error would pass for a fault."""
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    before = [backend.fp32_precision for backend in backends] if torch.cuda.is_initialized() else []
    try:
        for backend in backends if before else ():
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=False):
            backend.fp32_precision = precision


def run(model: nn.Module, example: Example, train_modules: Sequence[str] = ()) -> list[torch.Tensor]:
    """The outputs in eval mode and then, if auxiliary heads need it, with some modules in train mode."""
    with borrowed(model), _full_precision():
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        outputs = example.run(model)
        if train_modules:
            set_training(model, train_modules)
            with _NoDropout():
                outputs += example.run(model)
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


def widen_example(example: Example, step: Step) -> Example:
    """The example with noise in any new input channels."""
    if not isinstance(step, Widen) or not step.inputs:
        return example
    places = iter(range(len(example.tensors())))

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        growth = step.inputs.get(next(places))
        return grow_tensor("input", {"input": tensor}, growth, step) if growth else tensor

    return example.map(widened)


def old_outputs(outputs: Sequence[torch.Tensor], step: Step) -> list[torch.Tensor]:
    grown = step.outputs if isinstance(step, Widen) else {}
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
        fresh = example.fresh()
        try:
            outputs = run(model, fresh, train_modules)
        except Exception:
            return  # Not every model accepts noise: boxes, for one, must be well formed.
        if not any(tensor.isnan().any() for tensor in outputs):
            self.cases.append((fresh, outputs))

    def difference(self, grown: nn.Module, steps: Sequence[Step]) -> float:
        worst = 0.0
        for example, expected in self.cases:
            for step in steps:
                example = widen_example(example, step)
            outputs = run(grown, example, self.train_modules)
            for step in reversed(steps):
                outputs = old_outputs(outputs, step)
            worst = max(worst, difference(expected, outputs))
        return worst


def find_faults(candidates: Sequence[Any], passes: Callable[[list[Any]], bool]) -> list[Any]:
    """The candidates that can't join the others, by bisection. All of them together are known to fail."""
    good: list[Any] = []
    faults: list[Any] = []

    def sift(part: list[Any], known_to_fail: bool) -> bool:
        if not known_to_fail and passes(good + part):
            good.extend(part)
            return True
        if len(part) == 1:
            faults.extend(part)
        else:
            sift(part[len(part) // 2 :], sift(part[: len(part) // 2], False))
        return False

    sift(list(candidates), True)
    return faults
