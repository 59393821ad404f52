"""The attributes that change with the widths."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from growkit.couple.expressions import Expressions
from growkit.couple.values import Coupling
from growkit.trace.sizes import Attribute


def read_attributes(coupling: Coupling) -> set[str]:
    """The paths of the attributes that the size equations decide."""
    conditions = [side for equation in coupling.equations for side in (equation.left, equation.right)]
    conditions += [side for guard in coupling.guards for side in (guard.left, guard.right)]
    variables = Expressions(coupling).variables(*conditions)
    return {variable.path for variable in variables if isinstance(variable, Attribute)}


def changed_attributes(
    coupling: Coupling,
    described: Mapping[str, int],
    growth: Mapping[Any, int],
    eps: Mapping[str, float],
    eps_fields: Mapping[str, str],
) -> dict[str, tuple[Any, Any]]:
    """`described` are the new values of the attributes that no code reads."""
    old, expressions = coupling.numbers, Expressions(coupling)
    new: dict[str, Any] = dict(described)
    for path, size in coupling.declared.items():
        if expressions.value(size, {}) == old.get(path):
            new[path] = expressions.value(size, growth)
    new.update({key.path: old[key.path] + n for key, n in growth.items() if isinstance(key, Attribute)})
    new.update(eps)
    votes: dict[str, Counter[float]] = defaultdict(Counter)
    for path, field in eps_fields.items():
        if path in eps:
            votes[field][eps[path]] += 1
    new.update({field: counts.most_common(1)[0][0] for field, counts in votes.items()})
    return {path: (old[path], value) for path, value in new.items() if value != old[path]}
