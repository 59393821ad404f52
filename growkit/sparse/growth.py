"""Growth under SparseGrow: around what is preserved, and by itself where a layer is full."""

from __future__ import annotations

import glob
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from growkit.errors import NothingToGrowError, RequestError
from growkit.pipeline.analysis import analyze
from growkit.pipeline.growth import Growth, commit, prepare
from growkit.reporting.channels import Group
from growkit.reporting.report import Report
from growkit.sparse.thresholds import Thresholds
from growkit.steps._flags import steps_from
from growkit.trace.example import Examples

if TYPE_CHECKING:
    from growkit.sparse.sparsegrow import SparseGrow

# Each growth costs a trace and a step in the plan, so it is never by less than this share of the width.
_LEAST_SHARE = 1 / 8


class Shortage(NamedTuple):
    """A weight needs one of these axes, the first if it can grow, to be longer by this share."""

    axes: tuple[int, ...]
    share: float


def plan_growth(
    sparse: SparseGrow, example: Examples, channels: int | None, options: dict[str, Any]
) -> Growth:
    if unknown := options.keys() & {"labels", "batches", "loss", "blocks", "where"}:
        raise RequestError(f"expand has no option {', '.join(sorted(unknown))}")
    steps = steps_from(channels=channels, **options)
    return prepare(sparse.core, steps, example, inplace=True, protect=sparse.protected())


def apply_growth(sparse: SparseGrow, example: Examples, growth: Growth) -> None:
    for module in sparse.model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            # New rows are calibrated on the example, and each rank has its own.
            for tensor in growth.proofs[0].tensors.values():
                torch.distributed.broadcast(tensor, group=module.process_group, group_src=0)
    commit(sparse.model, growth, sparse.optimizer)
    sparse.attach(growth.changes[0])
    sparse.grown_at = sparse.steps


def short_of_weights(sparse: SparseGrow, thresholds: Thresholds) -> dict[str, Shortage]:
    """A layer is short if it has not twice the free weights that the next task is expected to keep."""
    found = {}
    for name, pruner in sparse.pruners.items():
        usual = pruner.preserved_count / max(sparse.tasks, 1)
        missing = 2 * (usual if sparse.density is None else thresholds.budget(pruner)) - pruner.free_count
        if missing > 0:
            found[name] = Shortage((pruner.axis, 1 - pruner.axis), missing / pruner.parameter.numel())
    return found


def expand_full_layers(sparse: SparseGrow, example: Examples, budget: float) -> list[Report]:
    reports = []
    groups = analyze(sparse.core, example).groups if sparse.shortages() else []
    for name in list(sparse.shortages()):
        # Widening an earlier layer adds free columns to this one, which may be enough.
        if (shortage := sparse.shortages().get(name)) is None:
            continue
        for axis in shortage.axes:
            group = next((g for g in groups if not g.held and (name, axis) in g.members), None)
            if group and (growth := _largest_within(sparse, example, group, shortage.share, budget)):
                sparse.grow(example, growth)
                reports.append(growth.report)
                groups = analyze(sparse.core, example).groups
                break
    return reports


def _largest_within(
    sparse: SparseGrow, example: Examples, group: Group, share: float, budget: float
) -> Growth | None:
    units = math.ceil(group.width * max(share, _LEAST_SHARE) / group.granularity)
    while units > 0:
        try:
            growth = sparse.plan(example, units * group.granularity, only=glob.escape(group.writers[0]))
        except NothingToGrowError:
            return None
        before, after = growth.report.parameters_before, growth.report.parameters_after
        if after <= budget:
            return growth
        units = min(units - 1, int(units * (budget - before) / (after - before)))
    return None
