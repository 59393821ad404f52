"""Limit a widening to what a config can state, with size equations from the constructor's arithmetic."""

import math
from collections.abc import Mapping

from torch import nn

from growkit.couple.expressions import Expressions
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import hold
from growkit.couple.values import Coupling, Equation
from growkit.integrations.adapters import rank_axes
from growkit.settings.names import words
from growkit.settings.rebuild import Rebuild
from growkit.trace.sizes import Arithmetic, Attribute, Traced, origin_of, plain


def tie_to_config(built: Rebuild, coupling: Coupling) -> None:
    """Require that each shape and attribute stays what the constructor computes from the config."""
    title, equations = built.config.title, coupling.equations
    by_config = Hold(Cause.FIXED_SIZE, f"{title} has no way to state another width")
    by_constant = Hold(Cause.CONSTANT, f"a constant that is derived from {title} depends on this width")
    coupling.guards += built.guards
    sizes = [origin_of(size) for shape in built.shapes.values() for size in shape]
    factors = Expressions(coupling).variables(*(size for size in sizes if isinstance(size, Arithmetic)))
    for field in dict.fromkeys(factors):
        # A field such as `mlp_ratio` says how one width follows another, and keeps its value.
        if isinstance(field, Attribute) and words(field.path) & {"ratio", "ratios"}:
            equations.append(Equation(field, coupling.numbers[field.path], by_config))
    equations += [Equation(number.origin, plain(number), by_constant) for number in built.constants]
    for name, shape in built.shapes.items():
        leaf, old = coupling.leaves.get(name), list(map(plain, shape))
        axes = leaf.axes if leaf and [axis.size for axis in leaf.axes] == old else old
        equations += [
            Equation(axis, origin_of(size), by_config) for axis, size in zip(axes, shape, strict=True)
        ]
    for path, number in built.numbers.items():
        origin = origin_of(number)
        if isinstance(number, float) and isinstance(origin, Attribute):
            coupling.eps_fields[path] = origin.path
        elif not isinstance(number, int):
            coupling.fixed_eps.add(path)
        is_field = origin == Attribute(path) or path.endswith("config.num_labels")
        if is_field or coupling.numbers.get(path) != plain(number):
            continue
        if isinstance(number, int):
            equations.append(Equation(Attribute(path), origin, by_config))
        elif isinstance(number, Traced) and not isinstance(origin, Attribute):
            equations.append(Equation(origin, plain(number), by_constant))


def keep_adapter_ranks(modules: list[tuple[str, nn.Module]], coupling: Coupling) -> None:
    """Hold each adapter's rank, which its config states and its scale depends on."""
    why = Hold(Cause.FIXED_SIZE, "it is the rank of an adapter, which its config states")
    for name, axis in rank_axes(modules):
        if leaf := coupling.leaves.get(name):
            hold(leaf.axes[axis], why)


def fix_shared_eps(coupling: Coupling, eps: Mapping[str, float]) -> bool:
    """Keep a config's eps if the norms that share it would need different values. Say if any did."""
    fields, old = coupling.eps_fields, coupling.numbers
    new = {fields[path]: number for path, number in eps.items() if path in fields}
    norms = [path for path, field in fields.items() if path != field and path in old]
    disputed = {
        fields[p] for p in norms if fields[p] in new and not math.isclose(eps.get(p, old[p]), new[fields[p]])
    }
    coupling.fixed_eps |= {path for path, field in fields.items() if field in disputed}
    return bool(disputed)
