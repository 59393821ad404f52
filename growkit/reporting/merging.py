"""One report for all the steps of a growth."""

from collections.abc import Sequence
from dataclasses import replace

from growkit.plan.change import Change, renamed_by
from growkit.reporting.report import GroupChange, Report


def merged(reports: Sequence[Report], changes: Sequence[Change]) -> Report:
    """Join the reports of consecutive steps. Layers get the names that they have after all `changes`."""
    groups: dict[str, GroupChange] = {}
    layers: list[str] = []
    unchanged: dict[str, str] | None = None
    for number, report in enumerate(reports, 1):
        later = changes[number:]
        for group in (replace(group, name=renamed_by(later, group.name)) for group in report.groups):
            groups[group.name] = _joined(groups[group.name], group) if group.name in groups else group
        layers += [renamed_by(later, layer) for layer in report.layers]
        if report.groups or not any(each.groups for each in reports):
            own = {renamed_by(later, layer): why for layer, why in report.unchanged.items()}
            unchanged = own if unchanged is None else {n: why for n, why in own.items() if n in unchanged}
    inexact = [report for report in reports if not report.is_exact]
    taken = [r.new_token_probability for r in reports if r.new_token_probability is not None]
    return Report(
        " + ".join(dict.fromkeys(report.strategy for report in reports)),
        (inexact or reports)[-1].init,
        list(groups.values()),
        reports[0].parameters_before,
        reports[-1].parameters_after,
        max(report.difference for report in reports),
        layers=layers,
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        description="\n".join(report.description for report in reports if report.description),
        paths=reports[0].paths,
        unchanged=unchanged or {},
        is_exact=not inexact,
        active_parameters=next(filter(None, (report.active_parameters for report in reports[::-1])), None),
        expert_shares={
            renamed_by(changes[number:], path): shares
            for number, report in enumerate(reports, 1)
            for path, shares in report.expert_shares.items()
        },
        new_token_probability=next(iter(taken), None),
    )


def _joined(earlier: GroupChange, later: GroupChange) -> GroupChange:
    """A group counts as held only if no step has grown it."""
    if later.after == later.before and earlier.after != earlier.before:
        return earlier
    asked = later.asked + earlier.asked * (earlier.after != earlier.before)
    return replace(later, before=earlier.before, asked=asked)
