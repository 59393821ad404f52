"""`auto_expand`: widen the layers that have too little room for another task."""

from __future__ import annotations

import glob
import math
from typing import TYPE_CHECKING, NamedTuple

from growkit.errors import NothingToGrowError, RequestError
from growkit.pipeline.analysis import analyze
from growkit.pipeline.growth import Growth
from growkit.reporting.channels import Group
from growkit.reporting.report import Report
from growkit.trace.example import Examples

if TYPE_CHECKING:
    from growkit.sparse.sparsegrow import SparseGrow

# Each growth costs a trace and a step in the plan, so it is never by less than this share of the width.
_LEAST_SHARE = 1 / 8


class Shortage(NamedTuple):
    """A weight needs one of these axes, the first if it can grow, to be longer by this share."""

    axes: tuple[int, ...]
    share: float


def expand_full_layers(sparse: SparseGrow, example: Examples, budget: float) -> list[Report]:
    """Grow one group for each of `sparse.shortages()`, up to `budget` parameters in all."""
    reports = []
    groups = analyze(sparse.core, example).groups if sparse.shortages() else []
    for name in list(sparse.shortages()):
        # Widening an earlier layer adds free columns to this one, which may be enough.
        if (shortage := sparse.shortages().get(name)) is None:
            continue
        for axis in shortage.axes:
            group = next((g for g in groups if not g.held and (name, axis) in g.members), None)
            if group and (growth := _largest_within(sparse, example, group, shortage.share, budget)):
                sparse.grow(growth)
                reports.append(growth.report)
                groups = analyze(sparse.core, example).groups
                break
    return reports


def _largest_within(
    sparse: SparseGrow, example: Examples, group: Group, share: float, budget: float
) -> Growth | None:
    """Plan to widen a group by a share of its width, or by as much of that as the budget allows."""
    units = math.ceil(group.width * max(share, _LEAST_SHARE) / group.granularity)
    while units > 0:
        try:
            growth = sparse.plan(example, units * group.granularity, only=glob.escape(group.writers[0]))
        except (NothingToGrowError, RequestError):
            return None
        before, after = growth.report.parameters_before, growth.report.parameters_after
        if after <= budget:
            return growth
        units = min(units - 1, int(units * (budget - before) / (after - before)))
    return None
