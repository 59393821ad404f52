"""Check the edits of attributes that a file asks for. A file is not trusted."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from growkit.errors import CheckpointError
from growkit.limits import MAX_AMOUNT, MAX_LAYERS
from growkit.settings.names import name_of, words
from growkit.trace import attributes


def misfits(model: nn.Module, edits: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """The attributes that don't have the old value of their edit, with the value that they have."""
    found = attributes.numbers(model)
    for path in (path for path, (old, _) in edits.items() if isinstance(old, list | tuple)):
        with suppress(LookupError, ValueError, TypeError):
            found[path] = _as_stored(attributes.read(model, path))
    own = {path: found.get(path, "none") for path in edits}
    return {path: value for path, value in own.items() if value != _as_stored(edits[path][0])}


def check_edits(model: nn.Module, edits: Mapping[str, tuple[Any, Any]]) -> None:
    """A file may change a size, a ratio of sizes, an eps or a list of layers, and nothing else."""
    for path, value in misfits(model, edits).items():
        raise CheckpointError(
            f"the file was grown from a model whose {path} is {edits[path][0]!r:.40}, and this one has "
            f"{value}; build it as it was before any growth"
        )
    for path, (old, new) in edits.items():
        limit = MAX_AMOUNT if path.endswith("num_labels") else 2**40
        is_size = type(old) is int and type(new) is int and abs(new) < limit
        is_scale = attributes.is_eps(name_of(path)) or words(path) & {"ratio", "ratios"}
        are_lists = isinstance(old, list | tuple) and isinstance(new, list | tuple)
        if not (
            is_size
            or (is_scale and type(new) is float and 0 <= new < math.inf)
            or (
                are_lists and len(new) <= len(old) + MAX_LAYERS and set(map(type, new)) <= set(map(type, old))
            )
        ):
            raise CheckpointError(f"the file sets {path} to {new!r:.40}, which is neither a size nor an eps")


def _as_stored(value: Any) -> Any:
    """JSON has no tuples."""
    return json.loads(json.dumps(value))
