"""The attributes that change with the widths."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from growkit.couple.expressions import Expressions
from growkit.couple.groups import ChannelGroup
from growkit.couple.values import Coupling
from growkit.trace.sizes import Attribute

# Attributes that describe a model without steering it, such as timm's `num_features`.
_WIDTH = re.compile(
    r"num_features|num_classes|head_hidden_size|(embed|hidden|inner)_dim|dim|d_model|(hidden|intermediate)_size"
    r"|(in|out)_(features|channels|chs|chans)"
)
_HEAD_COUNT = re.compile(r"n(um)?_?(attention_|key_value_|kv_)?heads?")


def changed_attributes(
    coupling: Coupling,
    groups: Sequence[ChannelGroup],
    growth: Mapping[Any, int],
    eps: Mapping[str, float],
    eps_fields: Mapping[str, str] | None,
) -> dict[str, tuple[Any, Any]]:
    """`eps_fields` is given when a config's equations already cover every attribute."""
    old, expressions = coupling.numbers, Expressions(coupling)
    new: dict[str, Any] = {} if eps_fields is not None else _descriptive(coupling, groups, growth)
    for path, size in coupling.declared.items():
        if expressions.value(size, {}) == old.get(path):
            new[path] = expressions.value(size, growth)
    new.update({key.path: old[key.path] + n for key, n in growth.items() if isinstance(key, Attribute)})
    new.update(eps)
    votes: dict[str, Counter[float]] = defaultdict(Counter)
    for path, field in (eps_fields or {}).items():
        if path in eps:
            votes[field][eps[path]] += 1
    new.update({field: counts.most_common(1)[0][0] for field, counts in votes.items()})
    return {path: (old[path], value) for path, value in new.items() if value != old[path]}


def _descriptive(
    coupling: Coupling, groups: Sequence[ChannelGroup], growth: Mapping[Any, int]
) -> dict[str, int]:
    """An unread attribute named like a width follows if its module's sizes of that value change alike."""
    expressions = Expressions(coupling)
    conditions = [side for equation in coupling.equations for side in (equation.left, equation.right)]
    conditions += [side for guard in coupling.guards for side in (guard.left, guard.right)]
    read = {
        variable.path for variable in expressions.variables(*conditions) if isinstance(variable, Attribute)
    }
    widths: dict[tuple[str, int], set[int]] = defaultdict(set)
    heads: dict[tuple[str, int], set[int]] = defaultdict(set)
    for leaf in coupling.leaves.values():
        for axis in leaf.summed_axes | leaf.written_axes:
            for module in _enclosing(leaf.name):
                widths[module, leaf.axes[axis].size].add(expressions.value(leaf.axes[axis], growth))
    for group in groups:
        for module in (
            {m for layer in group.writers for m in (layer, *_enclosing(layer))} if group.unit > 1 else ()
        ):
            heads[module, group.dim.size].add(expressions.value(group.dim, growth))
    found = {}
    for path, value in coupling.numbers.items():
        module, _, name = path.rpartition(".")
        table = widths if _WIDTH.fullmatch(name) else heads if _HEAD_COUNT.fullmatch(name) else {}
        # A module's own `dim` is often an axis, never as large as a width worth following.
        if (
            path not in read
            and len(sizes := table.get((module, value), set())) == 1
            and (name != "dim" or value > 4)
        ):
            (found[path],) = sizes
    return found


def _enclosing(name: str) -> list[str]:
    return ["", *(name[:end] for end, letter in enumerate(name) if letter == ".")]
