"""Tell trained weights from those that an initialisation made."""

from collections.abc import Callable

import torch
from torch import nn

from growkit.torch_private import Convolution

# Some models draw their biases at 1e-6 in place of zero.
_ZERO = 1e-5
# The singular values of a matrix are taken from a corner of this size.
_CORNER = 512
# Reads a parameter's whole value.
Read = Callable[[torch.Tensor], torch.Tensor]


def looks_trained(block: nn.Module, read: Read) -> bool:
    """Whether most of a block's norms, most of its biases or most of its matrices are unlike new ones.

    A majority lets single layers have an initialisation of their own.
    """
    norms, biases, matrices = [], [], []
    for layer in block.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            values = read(parameter).detach().real.float()
            if "Norm" in type(layer).__name__:
                norms.append(_varies(values))
            elif name == "bias" and isinstance(layer, nn.Linear | Convolution):
                biases.append(
                    _varies(values) and not _is_uniform(values, layer.weight.shape[1:].numel() ** -0.5)
                )
            elif values.ndim > 1 and min(values.flatten(1).shape) >= 4 and _varies(values):
                matrices.append(_has_structure(values.flatten(1)[:_CORNER, :_CORNER]))
    return any(2 * sum(votes) > len(votes) for votes in (norms, biases, matrices))


def _varies(values: torch.Tensor) -> bool:
    return bool(values.numel() and values.max() - values.min() > _ZERO)


def _is_uniform(values: torch.Tensor, bound: float) -> bool:
    """Whether the values could have been drawn evenly from within ±bound, as torch draws a bias."""
    largest = float(values.abs().max()) / bound
    # The first allows for 16-bit rounding. The second is the chance that all stay so far inside.
    return largest < 1.01 and largest ** values.numel() > 1e-9


def _has_structure(matrix: torch.Tensor) -> bool:
    """Whether the largest singular value is far past σ(√rows + √columns), that of independent entries."""
    centred = matrix - matrix.mean()
    return bool(
        torch.linalg.matrix_norm(centred, 2) > 1.3 * centred.std() * sum(side**0.5 for side in matrix.shape)
    )
