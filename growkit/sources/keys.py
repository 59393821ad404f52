"""Do to a model what the keys of a bare checkpoint say was done to it."""

import torch
from torch import nn

from growkit.integrations.keys import reparametrised, standard_keys, wrapped_heads
from growkit.sources import layers
from growkit.sources.edits import module_at
from growkit.store.metadata import Tensors
from growkit.torch_private import parameters_of


def adapt(model: nn.Module, tensors: Tensors) -> tuple[Tensors, list[str]]:
    """Change the model to what the keys show. Gives the tensors under its keys, and notes for the report."""
    tensors, notes, own = dict(tensors), [], reparametrised(model.state_dict())
    for path, place in wrapped_heads(standard_keys(tensors)[0]).items():
        if isinstance(head := module_at(model, path), nn.Linear):
            model.set_submodule(path, nn.Sequential(*[nn.Dropout()] * place, head).train(head.training))
            notes += [
                f"{path}.0 has no weights, and was taken for Dropout(0.5); "
                "if it is not, give --model module:factory"
            ] * place
    for name, (kind, parts) in reparametrised(tensors).items():
        path, _, leaf = name.rpartition(".")
        if name in own and own[name][0].rpartition(".")[2] == kind.rpartition(".")[2]:
            # torch's two ways to do the same thing.
            tensors |= dict(zip(own[name][1], [tensors.pop(part) for part in parts], strict=True))
        elif (layer := module_at(model, path)) is not None and parameters_of(layer).get(leaf) is not None:
            layers.reparametrise(
                layer, leaf, kind, _axis(tensors[parts[1]]) if "weight_norm" in kind else None
            )
    return tensors, notes


def _axis(magnitudes: torch.Tensor) -> int | None:
    return max(range(magnitudes.ndim), key=magnitudes.size, default=None)
