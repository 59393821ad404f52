"""The one table of rules. An operation that is not in it holds everything it touches."""

from collections.abc import Callable, Sequence
from typing import Any

from growkit.couple.call import Call
from growkit.couple.values import Value

Rule = Callable[[Call], Value | Sequence[Value]]

# Keyed by operation name, or by the class of a module or autograd.Function that counts as one operation.
RULES: dict[Any, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operations whose names are listed, separated by white space."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
