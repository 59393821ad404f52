"""Which entries the last growth added, as JSON that outlives the steps: an ordinary model folder has none."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, first_line
from growkit.steps import Step

# By parameter: [axis, start, stop] for each slab of new entries. A wholly new parameter has none.
Slabs = dict[str, list[list[int]]]
SIDECAR = "growkit.json"
_VERSION = 1


def slabs_of(step: Step, model: nn.Module, earlier: Slabs) -> Slabs:
    """`earlier` are those of a step that belongs to the same growth, and added whole parameters."""
    names = {name for name, _ in model.named_parameters()}
    slabs = {
        name: [
            [axis.axis, start + run.kept, start + run.kept + run.added]
            for axis in growth.axes
            for run, _, start in axis.placed()
            if run.added
        ]
        for name, growth in step.tensors.items()
        if name in names and growth.axes
    }
    return slabs | {name: [] for name in (*step.added_parameters(model), *map(step.renamed, earlier))}


def mask_of(name: str, parameter: torch.Tensor, slabs: Mapping[str, Any]) -> torch.Tensor:
    mask = torch.full_like(parameter, slabs.get(name) == [], dtype=torch.bool)
    try:
        for axis, start, stop in slabs.get(name, ()):
            mask.narrow(axis, start, stop - start).fill_(True)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise CheckpointError(
            f"the record of new entries does not fit {name} ({first_line(error)})"
        ) from error
    return mask


def write_sidecar(folder: Path, slabs: Slabs) -> None:
    if slabs:
        (folder / SIDECAR).write_text(json.dumps({"version": _VERSION, "new": slabs}, separators=(",", ":")))


def read_sidecar(folder: Path) -> Slabs:
    if not (file := folder / SIDECAR).is_file():
        return {}
    try:
        data = json.loads(file.read_bytes())
        if data["version"] != _VERSION:
            raise CheckpointError(f"{file} has version {data['version']!r:.20}; upgrade growkit")
        return dict(data["new"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(
            f"{file} is damaged ({first_line(error)}); the model loads without it"
        ) from error
