"""The precision in which models are compared, and the difference that it excuses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import nn

from growkit.torch_private import get_fp32_precision, set_fp32_precision
from growkit.trace.example import Example, Examples
from growkit.trace.graph import Trace
from growkit.trace.tensors import named_tensors, swap_tensors

# Relative to the largest output. Real faults have been as small as 8e-4.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
HALF_TOLERANCE = 3e-2
Inputs = TypeVar("Inputs", Example, Examples)


def tolerance(trace: Trace) -> float:
    """Return the tolerance of the lowest precision in which the model computes from its inputs."""
    varying, found = set(), [TOLERANCES[torch.float64]]
    for node in trace.graph.nodes:
        if node.op == "placeholder" or any(source in varying for source in node.all_input_nodes):
            varying.add(node)
            if "dtype" in node.meta and node.meta["dtype"].is_floating_point:
                found.append(TOLERANCES.get(node.meta["dtype"], HALF_TOLERANCE))
    return max(found)


def raised(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a floating-point tensor in at least this precision, and any other as it is."""
    is_lower = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
    return tensor.detach().to(dtype) if is_lower else tensor


def promote(model: nn.Module, example: Inputs, dtype: torch.dtype = torch.float32) -> Inputs:
    """Raise the model itself, and its example, to at least this precision."""
    pairs = ((name, tensor, raised(tensor, dtype)) for name, tensor in named_tensors(model).items())
    swap_tensors(model, {name: new for name, old, new in pairs if new is not old})
    return example.map(lambda tensor: raised(tensor, dtype))


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and the like, whose error would pass for a fault. CUDA convolutions default to it."""
    backends = ["mkldnn", "cuda"] if torch.cuda.is_initialized() else ["mkldnn"]
    levels = [(backend, kind) for backend in backends for kind in ("all", "conv", "rnn", "matmul")]
    is_lowered = any(get_fp32_precision(*level) not in ("none", "ieee") for level in levels)
    with ExitStack() as undo:
        # A level reads as the one above it until it is set, and can't be unset. So set the top one, and then
        # only those that don't follow.
        for level in [("generic", "all"), *levels] if is_lowered else ():
            if (before := get_fp32_precision(*level)) != "ieee":
                undo.callback(set_fp32_precision, *level, before)
                set_fp32_precision(*level, "ieee")
        yield
