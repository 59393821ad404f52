"""Lateral growth: a twin beside each layer, added to its output."""

import copy
from typing import Any

import torch
from torch import nn

from growkit.apply.layers import draw
from growkit.steps._layers import AddLayers
from growkit.torch_private import buffers_of, is_persistent, parameters_of


class Lateral(AddLayers):
    kind, child, place = "lateral", "a lateral twin", "beside"

    def make(self, path: str, layer: Any, generator: torch.Generator) -> nn.Module:
        twin = copy.copy(layer)
        # Same class and settings, without the layer's hooks and earlier additions.
        vars(twin).update(vars(nn.Module()))
        for name, buffer in buffers_of(layer).items():
            twin.register_buffer(name, copy.deepcopy(buffer), is_persistent(layer, name))
        for name, parameter in parameters_of(layer).items():
            twin.register_parameter(
                name, None if parameter is None else nn.Parameter(torch.zeros_like(parameter))
            )
        if not self.exact:
            draw(twin, generator)
        return twin
