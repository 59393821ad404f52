"""Automatic growth: widen just the groups that give a full layer room again."""

from __future__ import annotations

import glob
import math
from typing import TYPE_CHECKING, NamedTuple

from growkit.analysis import Group, analyze
from growkit.errors import NothingToGrowError
from growkit.growth import Growth
from growkit.summary import Report
from growkit.trace.example import Example

if TYPE_CHECKING:
    from growkit.sparse.sparsegrow import SparseGrow

# Each growth costs a trace and a step in the plan, so it is never by less than this share of the width.
_LEAST_SHARE = 1 / 8


class Shortage(NamedTuple):
    """A weight needs one of these axes, the first if it can grow, to be longer by this share."""

    axes: tuple[int, ...]
    share: float


def relieve(sparse: SparseGrow, example: Example, budget: float) -> list[Report]:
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
    sparse: SparseGrow, example: Example, group: Group, share: float, budget: float
) -> Growth | None:
    steps = math.ceil(group.width * max(share, _LEAST_SHARE) / group.step)
    while steps > 0:
        try:
            growth = sparse.plan(example, steps * group.step, only=glob.escape(group.writers[0]))
        except NothingToGrowError:
            return None
        before, after = growth.report.parameters_before, growth.report.parameters_after
        if after <= budget:
            return growth
        steps = min(steps - 1, int(steps * (budget - before) / (after - before)))
    return None
