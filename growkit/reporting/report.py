"""The report of one growth."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from growkit.errors import some
from growkit.reporting.tables import grown_table, held_table, shares_table, unchanged_table


@dataclass(frozen=True)
class GroupChange:
    name: str
    before: int
    after: int
    asked: int
    # The least number of channels by which the group can grow; 0 if it is held.
    granularity: int
    held: str | None
    cause: str | None


@dataclass
class Report:
    """What one growth did. Print it, or read its fields."""

    strategy: str
    init: str
    groups: list[GroupChange]
    parameters_before: int
    parameters_after: int
    # The largest change of an output, relative to its scale, in float32 or better. NaN if it was not run.
    difference: float
    # The same once the new weights are rounded to a 16-bit dtype, if the model has one.
    stored_difference: float | None = None
    layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What was added, for growth that the table of groups doesn't show.
    description: str = ""
    # The ways through the model that were traced.
    paths: list[str] = field(default_factory=list)
    # Each layer that was neither grown nor held, and why.
    unchanged: dict[str, str] = field(default_factory=dict)
    is_exact: bool = True
    # The mean probability of new tokens on the example, if tokens were added to a model that scores them.
    new_token_probability: float | None = None
    # If the growth added experts: the parameters that one token uses, and for each mixture the share of the
    # example's tokens that go to each expert.
    active_parameters: int | None = None
    expert_shares: dict[str, list[float]] = field(default_factory=dict)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Report:
        """Read a report as a model carries it. Releases up to 0.2 pickled groups with another key."""
        groups = [GroupChange(*group.values()) for group in data["groups"]]
        return Report(**{"is_exact": data["init"] not in ("random", "copy"), **data, "groups": groups})

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        grown = [group for group in self.groups if group.after != group.before]
        if grown:
            yield grown_table(grown)
        if self.description:
            yield Text(self.description)
        if self.expert_shares:
            yield shares_table(self.expert_shares)
        if held := [
            (group.name, group.before, group.held, group.cause) for group in self.groups if group.held
        ]:
            yield held_table(held)
        if self.groups and self.unchanged:
            yield unchanged_table(self.unchanged)
        if len(self.paths) > 1:
            yield Text(f"Paths: {some(self.paths, 6)}")
        share = self.parameters_after / max(self.parameters_before, 1) - 1
        yield Text(f"Parameters: {self.parameters_before:,} -> {self.parameters_after:,} ({share:+.1%})")
        if self.active_parameters is not None:
            yield Text(f"Active for each token: {self.active_parameters:,}")
        verdict = "exact" if self.is_exact else f"not exact: {self.init} init changes the function"
        if math.isnan(self.difference):
            yield Text("Not verified, since no weight was read: a real run may hold more")
        else:
            yield Text(f"Output difference: {self.difference:.1e} of the output's scale ({verdict})")
        if self.stored_difference is not None:
            yield Text(f"After rounding to the stored dtype: {self.stored_difference:.1e}")
        if (taken := self.new_token_probability) is not None:
            yield Text(f"The new tokens take {100 * taken:.2g}% of the probability on the example")
        yield from (Text(f"Note: {note}") for note in self.notes)
