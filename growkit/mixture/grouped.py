"""A linear layer with a weight for each run of rows, as one operator.

torch's `grouped_mm` wants rows of a multiple of 16 bytes, and compiles in bfloat16 only. This one takes any
size and dtype. As an operator it hides the lengths of the runs from `torch.compile`, whose shapes stay fixed.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("growkit::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor) -> Tensor:
    """Apply `weight[i]` and `bias[i]` to the next `counts[i]` rows of `x`, for each i in turn."""
    result, sizes = x.new_empty(len(x), weight.shape[1]), counts.tolist()
    for index, (rows, out) in enumerate(zip(x.split(sizes), result.split(sizes), strict=True)):
        if bias is None:
            torch.mm(rows, weight[index].T, out=out)
        else:
            torch.addmm(bias[index], rows, weight[index].T, out=out)
    return result


@torch.library.custom_op("growkit::grouped_outer", mutates_args=())
def _grouped_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """For each run, the sum of the outer products of its rows."""
    result, sizes = left.new_empty(len(counts), left.shape[1], right.shape[1]), counts.tolist()
    for a, b, out in zip(left.split(sizes), right.split(sizes), result, strict=True):
        torch.mm(a.T, b, out=out)
    return result


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, counts = inputs
    ctx.save_for_backward(x, weight, counts)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, counts), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        grouped_linear(gradient, weight.mT, None, counts) if needs[0] else None,
        _grouped_outer(gradient, x, counts) if needs[1] else None,
        _grouped_outer(gradient, x.new_ones(len(x), 1), counts).squeeze(-1) if needs[2] else None,
        None,
    )


grouped_linear.register_autograd(_backward, setup_context=_keep_inputs)
grouped_linear.register_fake(lambda x, weight, bias, counts: x.new_empty(x.shape[0], weight.shape[1]))
_grouped_outer.register_fake(lambda a, b, counts: a.new_empty(counts.shape[0], a.shape[1], b.shape[1]))
