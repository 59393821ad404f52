"""Weights in a checkpoint that its class has no place for, such as another head, or layers for drafting.

Other classes and other runtimes use them, so they go into the grown checkpoint.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from growkit.errors import CheckpointError, some
from growkit.integrations.transformers_folders import (
    block_of,
    draft_layers,
    is_expected,
    list_of,
    skipped_keys,
)
from growkit.plan.change import Change
from growkit.store.metadata import Tensors

# Before their keys among the extra tensors of a file in growkit's format.
PREFIX = "unused/"


def find_unused(model: Any, tensors: Tensors, reported: Collection[str], folder: Path) -> Tensors:
    """Pick them out of a folder's tensors. Further blocks mean that its config is wrong, and are refused."""
    keys = skipped_keys(model, tensors.keys(), reported)
    kinds = {re.sub(r"\d+", "", key) for key in model.state_dict()}
    blocks = [key for key in keys if re.sub(r"\d+", "", key) in kinds and not is_expected(model, key)]
    if blocks and not draft_layers(model.config):
        raise CheckpointError(
            f"the weights don't fit {folder / 'config.json'}; not in the model: {some(blocks, 3)}"
        )
    return {key: tensors[key] for key in keys}


def after_growth(unused: Tensors, model: Any, changes: Sequence[Change]) -> Tensors:
    """Return them under their keys in the grown checkpoint. Refuse if they would have to grow too.

    The model is as it was before the changes. Nothing shows how such weights are used, so none can be grown.
    """
    grown = {a.old_size for c in changes for growth in c.tensors.values() for a in growth.axes}
    added = [path for change in changes for path in change.added]
    renamed, stale = {}, []
    for key, tensor in unused.items():
        # A layer may read two states side by side.
        if any(size in grown or size / 2 in grown for size in tensor.shape) or (
            added and block_of(model, key)
        ):
            stale.append(key)
        elif place := list_of(model, key):
            number = place[1] + sum(path.rpartition(".")[0] == place[0] for path in added)
            key = re.sub(r"\.\d+\.", f".{number}.", key, count=1)
        renamed[key] = tensor
    if stale:
        raise CheckpointError(
            f"the checkpoint has weights that {type(model).__name__} does not use, and that would not fit "
            f"the grown model: {some(stale)}; pass --drop-unused to leave such weights out, or name a "
            'class that uses them as "architectures" in config.json'
        )
    return renamed
