"""Check that another class computes what a transformers model's own does, on inputs of any length."""

from collections.abc import Callable
from typing import Any

import torch

from growkit.integrations.transformers_mixtures import miniature_inputs
from growkit.trace.containers import output_tensors
from growkit.trace.restore import restoring
from growkit.verify.difference import difference
from growkit.verify.precision import full_precision

# Large random weights amplify rounding, and a fault even more.
_TOLERANCE = 2e-3


def survives(miniature: Any, convert: Callable[[Any], None]) -> bool:
    """Whether the miniature's outputs stay through `convert`, in train mode too. It is left as it was.

    A short example can't show a sliding window or a scale at far positions, and verification leaves dropout
    out. In a miniature all of these show.
    """
    with restoring(miniature), full_precision(), torch.no_grad():
        before = _outputs(miniature)
        convert(miniature)
        return difference(before, _outputs(miniature)) <= _TOLERANCE


def _outputs(model: Any) -> list[torch.Tensor]:
    torch.default_generator.manual_seed(0)
    return list(output_tensors(model.train()(**miniature_inputs())))
