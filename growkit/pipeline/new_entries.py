"""Which entries the last growth added, as slabs of each parameter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.apply.derived import derive
from growkit.errors import CheckpointError, first_line
from growkit.plan.change import Change
from growkit.plan.derived import Derived
from growkit.plan.resizing import TensorGrowth

# By parameter: [axis, start, stop] for each slab of new entries. A slab that is bounded on further axes
# goes on with those. A wholly new parameter has none.
Slabs = dict[str, list[list[int]]]
SIDECAR = "growkit.json"
_VERSION = 1


def slabs_of(change: Change, model: nn.Module, earlier: Slabs) -> Slabs:
    """List the new entries of a model after a change. `earlier` are those of the growth's steps so far."""
    slabs: dict[str, Any] = {change.renamed(name): own for name, own in earlier.items()}
    for name, growth in change.tensors.items():
        if growth.axes and slabs.get(name) != []:
            slabs[name] = [part for slab in slabs.get(name, ()) for part in _moved(slab, growth)] + [
                [axis.axis, start + run.kept, start + run.kept + run.added]
                for axis in growth.axes
                for run, _, start in axis.placed()
                if run.added
            ]
            slabs[name] += [[a.axis, a.reused.start, a.reused.stop] for a in growth.axes if a.reused]
    slabs |= {name: _derived_slabs(derived, earlier) for name, derived in change.derived.items()}
    slabs |= {name: [] for name in change.added_parameters(model)}
    return {name: slabs[name] for name, _ in model.named_parameters() if slabs.get(name) is not None}


def _moved(slab: list[int], growth: TensorGrowth) -> list[list[int]]:
    """Where a slab lies once its tensor has grown. New entries in its middle cut it into parts."""
    if len(slab) > 3:
        return [first + rest for first in _moved(slab[:3], growth) for rest in _moved(slab[3:], growth)]
    number, start, stop = slab
    if (axis := next((axis for axis in growth.axes if axis.axis == number), None)) is None:
        return [slab]
    parts = ((max(start, old), min(stop, old + run.kept), new - old) for run, old, new in axis.placed())
    return [[number, first + shift, end + shift] for first, end, shift in parts if first < end]


def _derived_slabs(derived: Derived, earlier: Slabs) -> list[list[int]] | None:
    """Its own new entries, and those that were new in its sources. None if it has neither."""
    own = [list(slab) for slab in derived.new]
    if earlier.keys().isdisjoint(derived.sources):
        return own or None
    masks = {
        name: mask_of(name, torch.empty(shape, dtype=torch.bool), earlier)
        for name, shape in derived.sources.items()
    }
    mask = derive(derived, masks, as_weights=False)
    if own:
        mask |= mask_of("", mask, {"": own})
    return [] if mask.all() else _slabs_in(mask) or None


def _slabs_in(mask: torch.Tensor) -> list[list[int]]:
    """Slabs that cover just the true entries."""
    slabs = []
    for axis in range(mask.ndim):
        is_full = mask.movedim(axis, 0).reshape(mask.shape[axis], -1).all(1)
        edges = nn.functional.pad(is_full.int(), (1, 1)).diff().nonzero().view(-1, 2)
        slabs += [[axis, start, stop] for start, stop in edges.tolist()]
    left = mask & ~mask_of("", mask, {"": slabs}) if slabs else mask
    for index in (index for index, part in enumerate(left) if part.any()):
        for inner in _slabs_in(mask[index]):
            slabs.append([0, index, index + 1, *(n + (place % 3 == 0) for place, n in enumerate(inner))])
    return slabs


def mask_of(name: str, parameter: torch.Tensor, slabs: Mapping[str, Any]) -> torch.Tensor:
    mask = torch.full_like(parameter, slabs.get(name) == [], dtype=torch.bool)
    try:
        for slab in slabs.get(name, ()):
            part = mask
            for axis, start, stop in zip(slab[::3], slab[1::3], slab[2::3], strict=True):
                part = part.narrow(axis, start, stop - start)
            part.fill_(True)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise CheckpointError(
            f"the record of new entries does not fit {name} ({first_line(error)})"
        ) from error
    return mask


def read_sidecar(folder: Path) -> Slabs:
    """The new entries of a folder that release 0.2.0 wrote."""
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
