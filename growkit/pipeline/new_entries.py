"""Which entries the last growth added, as JSON that outlives the steps: an ordinary model folder has none."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, first_line
from growkit.plan.change import Change
from growkit.plan.resizing import TensorGrowth

# By parameter: [axis, start, stop] for each slab of new entries. A wholly new parameter has none.
Slabs = dict[str, list[list[int]]]
SIDECAR = "growkit.json"
_VERSION = 1


def slabs_of(change: Change, model: nn.Module, earlier: Slabs) -> Slabs:
    """List the new entries of a model after a change. `earlier` are those of the growth's steps so far."""
    slabs = {change.renamed(name): own for name, own in earlier.items()}
    for name, growth in change.tensors.items():
        if growth.axes and slabs.get(name) != []:
            slabs[name] = [part for slab in slabs.get(name, ()) for part in _moved(slab, growth)] + [
                [axis.axis, start + run.kept, start + run.kept + run.added]
                for axis in growth.axes
                for run, _, start in axis.placed()
                if run.added
            ]
            slabs[name] += [[a.axis, a.reused.start, a.reused.stop] for a in growth.axes if a.reused]
    slabs |= {name: [] for name in change.added_parameters(model)}
    return {name: slabs[name] for name, _ in model.named_parameters() if name in slabs}


def _moved(slab: list[int], growth: TensorGrowth) -> list[list[int]]:
    """Where a slab lies once its tensor has grown. New entries in its middle cut it into parts."""
    number, start, stop = slab
    if (axis := next((axis for axis in growth.axes if axis.axis == number), None)) is None:
        return [slab]
    parts = ((max(start, old), min(stop, old + run.kept), new - old) for run, old, new in axis.placed())
    return [[number, first + shift, end + shift] for first, end, shift in parts if first < end]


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
