"""Groups of channels as tables for a terminal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from growkit.couple.holds import advice_for
from growkit.errors import some


def plain_table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(
            column,
            justify="right" if column in ("Groups", "Layers", "Width", "Granularity") else "left",
            overflow="fold",
        )
    return table


def grown_table(groups: Sequence[Any]) -> Table:
    alike: dict[tuple[int, int, int, int], list[str]] = defaultdict(list)
    for group in groups:
        alike[group.before, group.after, group.asked, group.granularity].append(group.name)
    table = plain_table("Groups", "Width", "Rounding", "Grown")
    for (before, after, asked, granularity), names in alike.items():
        rounding = (
            ""
            if after - before == asked
            else f"+{asked} to +{after - before}" + f" (granularity {granularity})" * (granularity > 1)
        )
        table.add_row(str(len(names)), f"{before} -> {after}", rounding, Text(some(names, 2)))
    return table


def shares_table(shares: Mapping[str, Sequence[float]], limit: int = 6) -> Table:
    """The first mixtures and the last. Of many experts, only the range is shown."""
    table, paths = plain_table("Mixture", "The example's tokens for each expert, in %"), list(shares)
    for path in paths if len(paths) <= limit else [*paths[: limit - 2], None, paths[-1]]:
        if path is None:
            table.add_row(f"{len(paths) - limit + 1} more")
            continue
        own = [f"{100 * share:3.0f}" for share in shares[path]]
        table.add_row(Text(path), " ".join(own) if len(own) <= 16 else f"{min(own)} to {max(own).strip()}")
    return table


def group_tables(groups: Sequence[Any]) -> Iterator[Table]:
    """The groups of an analysis. Those that differ only in a block's number share a row."""
    alike: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for group in groups:
        if not group.held:
            alike[_without_numbers(group.name), group.width, group.granularity].append(group)
    table = plain_table("Groups", "Width", "Granularity", "Can grow")
    for (_, width, granularity), members in alike.items():
        table.add_row(
            str(len(members)), str(width), str(granularity), Text(some([g.name for g in members], 2))
        )
    if alike:
        yield table
    if held := [(group.name, group.width, group.held, group.cause) for group in groups if group.held]:
        yield held_table(held)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)


def held_table(held: Sequence[tuple[str, int, str, Any]]) -> Table:
    """Groups whose reasons differ only in a block's number share a row. Each advice is given once."""
    advised: set[str] = set()
    alike: dict[str, list[tuple[str, int, str, Any]]] = defaultdict(list)
    for group in held:
        alike[_without_numbers(group[2])].append(group)
    table = plain_table("Groups", "Width", "Held", "Why")
    for groups in alike.values():
        names, widths, (reason, *_), (cause, *_) = zip(*groups, strict=True)
        if cause and (advice := advice_for(cause, reason)) not in advised and "; " not in reason:
            advised.add(advice)
            reason += f"; {advice}"
        shown = "..".join(map(str, dict.fromkeys([min(widths), max(widths)])))
        table.add_row(str(len(groups)), shown, Text(some(list(names), 1)), Text(reason))
    return table


def unchanged_table(reasons: dict[str, str]) -> Table:
    table = plain_table("Layers", "Unchanged", "Why")
    for reason in dict.fromkeys(reasons.values()):
        layers = [layer for layer, why in reasons.items() if why == reason]
        table.add_row(str(len(layers)), Text(some(layers)), reason)
    return table
