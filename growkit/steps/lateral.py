"""Lateral growth: a parallel layer beside each layer, added to its output."""

import copy
from typing import Any

import torch
from torch import nn

from growkit.apply.layers import draw
from growkit.steps._layers import AddLayers, LayersPlan
from growkit.torch_private import buffers_of, is_persistent, parameters_of


class LateralPlan(LayersPlan):
    kind = "lateral"
    child = "a parallel layer"
    place = "beside"

    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module:
        parallel = copy.copy(layer)
        # Same class and settings, without the layer's hooks and earlier additions.
        vars(parallel).update(vars(nn.Module()))
        for name, buffer in buffers_of(layer).items():
            parallel.register_buffer(name, copy.deepcopy(buffer), is_persistent(layer, name))
        for name, parameter in parameters_of(layer).items():
            parallel.register_parameter(
                name, None if parameter is None else nn.Parameter(torch.zeros_like(parameter))
            )
        if not self.exact:
            draw(parallel, generator)
        return parallel


class Lateral(AddLayers):
    """Put a layer of the same shape beside each linear or convolutional one. It starts at zero."""

    kind = "lateral"
    stored_as = LateralPlan
