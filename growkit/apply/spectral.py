"""Keep the largest singular value of a weight under spectral norm, which train mode estimates anew."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from growkit.plan.resizing import Resizing
from growkit.torch_private import spectral_weights
from growkit.trace.attributes import walk
from growkit.trace.lazy import LazyTensor

# The new rows stay this far within the room that there is, so that power iteration does not turn to them.
_MARGIN = 0.9


def keep_spectral_norms(model: nn.Module, resizing: Resizing, tensors: Mapping[str, torch.Tensor]) -> None:
    """Reshape the new rows and columns of such weights among the grown `tensors`, in place."""
    for weight, axis, vectors in spectral_weights(walk(model)):
        for name in (name for name in vectors if name in tensors):
            for growth in resizing.tensors[name].axes:
                tensors[name][growth.new_positions()] = 0
        if weight in tensors:
            change = partial(
                _fit_new_entries, {a.axis: a.new_positions() for a in resizing.tensors[weight].axes}, axis
            )
            tensor = tensors[weight]
            tensor.then(change) if isinstance(tensor, LazyTensor) else change(tensor)


def _fit_new_entries(new: Mapping[int, list[int]], row_axis: int, weight: torch.Tensor) -> None:
    masks = [torch.zeros_like(weight, dtype=torch.bool) for _ in range(2)]
    for axis, positions in new.items():
        masks[axis != row_axis].movedim(axis, 0)[positions] = True
    matrix, in_rows, in_columns = (
        tensor.movedim(row_axis, 0).flatten(1) for tensor in (weight.double(), *masks)
    )
    rows, columns, matrix = in_rows[:, 0], in_columns[0], matrix.clone()
    upper = matrix[~rows]
    upper[:, columns] = _within(upper[:, ~columns].T, upper[:, columns].T).T
    matrix[~rows], matrix[rows] = upper, _within(upper, matrix[rows])
    weight.movedim(row_axis, 0).copy_(matrix.view_as(weight.movedim(row_axis, 0)))


def _within(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return rows like `new` that leave the largest singular value σ of `old` and its vectors as they are.

    They are G √(σ² − oldᵀ old) with ‖G‖ < 1, so each direction gets less than the room that it has below σ.
    """
    if not new.any():
        return new
    _, values, directions = torch.linalg.svd(old, full_matrices=False)
    lost = 1 - (1 - (values / values[0]).square()).clamp(min=0).sqrt()
    rows = new * (_MARGIN * values[0] / torch.linalg.matrix_norm(new, 2)).clamp(max=1)
    return rows - (rows @ directions.T * lost) @ directions
