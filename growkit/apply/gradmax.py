"""GradMax (Evci et al. 2022): aim the non-zero side of new channels at the gradient.

The zero side of a new channel learns at the speed of its gradient, and that gradient depends on the other
side, which is ours to choose. We ascend the squared gradient norm while keeping a layer's new vectors
orthogonal and as long as they were. For a linear layer this is subspace iteration, and ends at the top
singular vectors that the paper takes; unlike a closed form it also works through any nonlinearity.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from growkit.errors import RequestError, refusing
from growkit.plan.resizing import Fill, Resizing
from growkit.trace.example import Example
from growkit.trace.tensors import swap_tensors

Loss = Callable[[nn.Module, Any], torch.Tensor]
_ITERATIONS = 12


def _last_fills(step: Resizing, name: str, like: torch.Tensor, fill: Fill) -> torch.Tensor:
    """Which entries of the grown tensor ended up with this fill."""
    mask = torch.zeros_like(like, dtype=torch.bool)
    for axis in step.tensors[name].axes:
        mask.movedim(axis.axis, 0)[axis.new_positions()] = False
        mask.movedim(axis.axis, 0)[axis.new_positions(fill)] = True
    return mask


def _orthogonal(rows: torch.Tensor) -> torch.Tensor:
    left, _, right = torch.linalg.svd(rows, full_matrices=False)
    return nn.functional.normalize(left @ right, dim=1)


def maximise_gradient(
    grown: nn.Module, step: Resizing, tensors: Mapping[str, torch.Tensor], batches: Sequence[Any], loss: Loss
) -> None:
    """Adjust `tensors`, which `grown` is using, in place."""
    names = {name for name, _ in grown.named_parameters()}
    live = {name: nn.Parameter(tensor) for name, tensor in tensors.items() if name in names}
    swap_tensors(grown, live)
    zeros = {name: mask for name in live if (mask := _last_fills(step, name, live[name], Fill.ZERO)).any()}
    zeros = {name: mask for name, mask in zeros.items() if live[name].ndim > 1}
    # With the mean fill it is the writers that start without a signal of their own.
    zeros |= {
        n: m for n in live if live[n].ndim > 1 and (m := _last_fills(step, n, live[n], Fill.MEAN)).any()
    }
    free = {name: mask for name in live if (mask := _last_fills(step, name, live[name], Fill.RANDOM)).any()}
    if not zeros or not free:
        return
    best, best_values = -1.0, {}
    for iteration in range(_ITERATIONS + 1):
        norm, ascent = _gradient_norm(grown, live, zeros, list(free), batches, loss)
        if norm > best:
            best, best_values = norm, {name: live[name].detach()[mask] for name, mask in free.items()}
        for name in free if iteration < _ITERATIONS else ():
            _turn(
                live[name].detach(), ascent[name], free[name], step, name, 2.0 * (1 - iteration / _ITERATIONS)
            )
    for name, values in best_values.items():
        live[name].detach()[free[name]] = values


def _gradient_norm(
    model: nn.Module,
    live: Mapping[str, nn.Parameter],
    zeros: Mapping[str, torch.Tensor],
    free: list[str],
    batches: Sequence[Any],
    loss: Loss,
) -> tuple[float, dict[str, torch.Tensor]]:
    # The fused kernels have no second derivative.
    with (
        refusing(RequestError, "gradmax could not differentiate the loss twice"),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        total = torch.stack([loss(model, batch) for batch in batches]).mean()
        first = torch.autograd.grad(
            total, [live[n] for n in zeros], create_graph=True, materialize_grads=True
        )
        norm = torch.stack(
            [(g * mask).square().sum() for g, mask in zip(first, zeros.values(), strict=True)]
        ).sum()
        second = torch.autograd.grad(norm, [live[name] for name in free], materialize_grads=True)
    return norm.item(), dict(zip(free, second, strict=True))


def _turn(
    weight: torch.Tensor, ascent: torch.Tensor, free: torch.Tensor, step: Resizing, name: str, rate: float
) -> None:
    for axis in step.tensors[name].axes:
        if rows := axis.new_positions(Fill.RANDOM):
            whole, mask = weight.movedim(axis.axis, 0), free.movedim(axis.axis, 0)[rows]
            current = (whole[rows] * mask).reshape(len(rows), -1)
            direction = (ascent.movedim(axis.axis, 0)[rows] * mask).reshape(len(rows), -1)
            unit = nn.functional.normalize(current, dim=1) + rate * nn.functional.normalize(
                direction, dim=1, eps=1e-30
            )
            turned = _orthogonal(unit) * current.norm(dim=1, keepdim=True)
            whole[rows] = torch.where(mask, turned.view(mask.shape), whole[rows])


def cross_entropy(model: nn.Module, batch: Any) -> torch.Tensor:
    inputs, labels = batch
    output = Example.of(inputs).call(model)
    return nn.functional.cross_entropy(getattr(output, "logits", output), labels)
