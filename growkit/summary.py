"""The report of one growth."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from growkit.errors import some


@dataclass(frozen=True)
class GroupChange:
    name: str
    before: int
    after: int
    asked: int
    step: int
    held: str | None
    cause: str | None


@dataclass
class Report:
    """What one call of `expand` did. Print it, or read its fields."""

    strategy: str
    init: str
    groups: list[GroupChange]
    parameters_before: int
    parameters_after: int
    # The largest change of an output, relative to its scale, in float32 or better.
    difference: float
    # The same once the new weights are rounded to a 16-bit dtype, if the model has one.
    stored_difference: float | None = None
    layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Report:
        return Report(**{**data, "groups": [GroupChange(**group) for group in data["groups"]]})

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        grown = [group for group in self.groups if group.after != group.before]
        if grown:
            yield _grown_table(grown)
        if self.layers:
            what = "a lateral twin beside" if self.strategy == "lateral" else "a hidden layer after"
            yield Text(f"Added {what} {len(self.layers)} layers: {some(self.layers)}")
        if held := [(group.name, group.before, group.held) for group in self.groups if group.held]:
            yield held_table(held)
        share = self.parameters_after / max(self.parameters_before, 1) - 1
        yield Text(f"Parameters: {self.parameters_before:,} -> {self.parameters_after:,} ({share:+.1%})")
        verdict = "not exact: random init changes the function" if self.init == "random" else "exact"
        yield Text(f"Output difference: {self.difference:.1e} of the output's scale ({verdict})")
        if self.stored_difference is not None:
            yield Text(f"After rounding to the stored dtype: {self.stored_difference:.1e}")
        yield from (Text(f"Note: {note}") for note in self.notes)


def plain_table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(
            column, justify="right" if column in ("Groups", "Width", "Step") else "left", overflow="fold"
        )
    return table


def _grown_table(groups: Sequence[GroupChange]) -> Table:
    alike: dict[tuple[int, int, int, int], list[str]] = defaultdict(list)
    for group in groups:
        alike[group.before, group.after, group.asked, group.step].append(group.name)
    table = plain_table("Groups", "Width", "Rounding", "Grown")
    for (before, after, asked, step), names in alike.items():
        rounding = (
            ""
            if after - before == asked
            else f"+{asked} to +{after - before}" + f" (step {step})" * (step > 1)
        )
        table.add_row(str(len(names)), f"{before} -> {after}", rounding, Text(some(names, 2)))
    return table


def group_tables(groups: Sequence[Any]) -> Iterator[Table]:
    """The groups of an analysis. Those that differ only in a block's number share a row."""
    alike: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for group in groups:
        if not group.held:
            alike[_without_numbers(group.name), group.width, group.step].append(group)
    table = plain_table("Groups", "Width", "Step", "Can grow")
    for (_, width, step), members in alike.items():
        table.add_row(str(len(members)), str(width), str(step), Text(some([g.name for g in members], 2)))
    if alike:
        yield table
    if held := [(group.name, group.width, group.held) for group in groups if group.held]:
        yield held_table(held)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)


def held_table(held: Sequence[tuple[str, int, str]]) -> Table:
    """Groups whose reasons differ only in a block's number share a row."""
    alike: dict[str, list[tuple[str, int, str]]] = defaultdict(list)
    for group in held:
        alike[_without_numbers(group[2])].append(group)
    table = plain_table("Groups", "Width", "Held", "Why")
    for groups in alike.values():
        widths = sorted({width for _, width, _ in groups})
        shown = str(widths[0]) if len(widths) == 1 else f"{widths[0]}..{widths[-1]}"
        table.add_row(
            str(len(groups)), shown, Text(some([name for name, _, _ in groups], 1)), Text(groups[0][2])
        )
    return table
