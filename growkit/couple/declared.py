"""The size attributes of torch's own layers, as expressions over the layouts of their weights."""

import operator
from functools import cache
from typing import Any

from torch import nn

from growkit.couple.layout import Layout
from growkit.couple.values import Coupling, Leaf
from growkit.torch_private import RunningNorm, buffers_of, parameters_of
from growkit.trace.attributes import join
from growkit.trace.sizes import Arithmetic, Attribute
from growkit.trace.tensors import tensors_in

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# For each attribute, the tensors that may show its value, and on which axis.
_SHOWN_BY: list[tuple[Any, dict[str, tuple[str, int]]]] = [
    (nn.Linear, {"out_features": ("weight", 0), "in_features": ("weight", 1)}),
    (nn.Embedding | nn.EmbeddingBag, {"num_embeddings": ("weight", 0), "embedding_dim": ("weight", 1)}),
    (RunningNorm, {"num_features": ("weight running_mean", 0)}),
    (nn.GroupNorm, {"num_channels": ("weight", 0)}),
    (nn.PReLU, {"num_parameters": ("weight", 0)}),
    (
        nn.RNNBase | nn.RNNCellBase,
        {"input_size": ("weight_ih_l0 weight_ih", 1), "hidden_size": ("weight_hh_l0 weight_hh", 1)},
    ),
    (
        nn.MultiheadAttention,
        {"kdim": ("k_proj_weight in_proj_weight", 1), "vdim": ("v_proj_weight in_proj_weight", 1)},
    ),
]


@cache
def _shown_by(kind: type) -> list[tuple[str, str, int]]:
    return [
        (name, *where) for base, shown in _SHOWN_BY if issubclass(kind, base) for name, where in shown.items()
    ]


def declared_sizes(modules: list[tuple[str, nn.Module]], coupling: Coupling) -> dict[str, Any]:
    @cache
    def leaves_by_tensor() -> dict[int, Leaf]:
        tensors = tensors_in(modules, parameters_of) | tensors_in(modules, buffers_of)
        return {id(tensors[name]): leaf for name, leaf in coupling.leaves.items() if name in tensors}

    def axes_of(path: str, module: nn.Module, names: str) -> list[Layout] | None:
        for name in names.split():
            if leaf := coupling.leaves.get(join(path, name)):
                return leaf.axes
            # A shared tensor is a leaf under its first name only.
            tensor = parameters_of(module).get(name, buffers_of(module).get(name))
            if tensor is not None and (leaf := leaves_by_tensor().get(id(tensor))):
                return leaf.axes
        # A reparametrised weight is known only from the call that it went into.
        return coupling.module_weights.get(path) if names == "weight" else None

    declared: dict[str, Any] = {}
    for path, module in modules:
        if isinstance(module, _CONVOLUTIONS) and (axes := axes_of(path, module, "weight")):
            whole, grouped = ("in", "out") if module.transposed else ("out", "in")
            declared[join(path, f"{whole}_channels")] = axes[0]
            groups = Attribute(join(path, "groups"))
            declared[join(path, f"{grouped}_channels")] = Arithmetic(operator.mul, axes[1], groups)  # type: ignore[arg-type]
        for attribute, names, axis in _shown_by(type(module)):  # type: ignore[arg-type]
            if (axes := axes_of(path, module, names)) and axis < len(axes):
                declared[join(path, attribute)] = axes[axis]
        # An einops layer runs on a tuple of its sizes, and is printed and copied from a dictionary of them.
        for index, name in enumerate(vars(module).get("axes_lengths", ())):
            if (used := join(path, f"_axes_lengths.{index}.1")) in coupling.numbers:
                declared[join(path, f"axes_lengths.{name}")] = Attribute(used)
    return declared
