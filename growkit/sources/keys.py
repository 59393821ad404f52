"""Do to a model what the keys of a bare checkpoint say was done to it."""

import torch
from torch import nn

from growkit.integrations.keys import reparametrised, standard_keys, wrapped_heads
from growkit.sources import layers
from growkit.sources.edits import module_at
from growkit.store.metadata import Tensors
from growkit.torch_private import parameters_of


def wrap_heads(model: nn.Module, tensors: Tensors) -> list[str]:
    """Put each head that the keys show inside a Sequential into one, and return their paths.

    Whatever else the Sequential had has left no key. Dropout stands in for a layer before the head.
    """
    wrapped = []
    for path, place in wrapped_heads(standard_keys(tensors)[0]).items():
        if isinstance(head := module_at(model, path), nn.Linear):
            model.set_submodule(path, nn.Sequential(*[nn.Dropout()] * place, head).train(head.training))
            wrapped.append(path)
    return wrapped


def reparametrise(model: nn.Module, tensors: Tensors) -> Tensors:
    """Give the model the pruning and the norms that the keys show, and return the tensors under its keys."""
    tensors, own = dict(tensors), reparametrised(model.state_dict())
    for name, (kind, parts) in reparametrised(tensors).items():
        path, _, leaf = name.rpartition(".")
        if name in own and own[name][0].rpartition(".")[2] == kind.rpartition(".")[2]:
            # torch's two ways to do the same thing.
            tensors |= dict(zip(own[name][1], [tensors.pop(part) for part in parts], strict=True))
        elif (layer := module_at(model, path)) is not None and parameters_of(layer).get(leaf) is not None:
            layers.reparametrise(
                layer, leaf, kind, _axis(tensors[parts[1]]) if "weight_norm" in kind else None
            )
    return tensors


def _axis(magnitudes: torch.Tensor) -> int | None:
    return max(range(magnitudes.ndim), key=magnitudes.size, default=None)
