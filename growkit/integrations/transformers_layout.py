"""The keys under which transformers stores a model's tensors. A stack of experts has some for each expert."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

import torch

from growkit.errors import Attempt
from growkit.integrations.libraries import optional

# For each of the model's keys, the stored keys and shapes whose entries it has, one after the other.
Layout = dict[str, dict[str, tuple[int, ...]]]


def layout_like(model: Any, tensors: Mapping[str, torch.Tensor], keys: Collection[str]) -> Layout:
    """Lay the model's tensors out as servers expect its experts, unless these `keys` are its own stacks'."""
    own: Layout = {key: {key: tuple(tensor.shape)} for key, tensor in tensors.items()}
    stacks = [key for key, tensor in tensors.items() if tensor.ndim == 3 and ".experts." in key]
    return (stacks and not any(key in keys for key in stacks) and _saved_layout(model, tensors)) or own


def _saved_layout(model: Any, tensors: Mapping[str, torch.Tensor]) -> Layout | None:
    """Find how `save_pretrained` would store these tensors. None if it does more than rename and cut them.

    Its conversion is run on small stand-ins whose entries are numbered.
    """
    shapes = [
        [min(size, 4) if axis or t.ndim != 3 else size for axis, size in enumerate(t.shape)]
        for t in tensors.values()
    ]
    starts = [0, *accumulate(map(math.prod, shapes))]
    keys, layout = list(tensors), {}
    stand_ins = {key: torch.arange(*starts[i : i + 2]).view(shapes[i]) for i, key in enumerate(keys)}
    with Attempt("converting the keys"):
        stored = optional("transformers.core_model_loading").revert_weight_conversion(model, stand_ins)
        runs: dict[str, dict[str, torch.Tensor]] = {key: {} for key in keys}
        for name, run in sorted(stored.items(), key=lambda item: int(item[1].min())):
            runs[keys[bisect_right(starts, int(run.min())) - 1]][name] = run
        for key, own in runs.items():
            shape = tuple(tensors[key].shape)
            part = shape if len(own) == 1 else (math.prod(shape[:-1]) // len(own), shape[-1])
            # Only runs of one size can be stacked.
            if not torch.equal(torch.stack(list(own.values())).flatten(), stand_ins[key].flatten()):
                return None
            layout[key] = dict.fromkeys(own, part)
        return layout
    return None
