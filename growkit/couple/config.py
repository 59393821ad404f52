"""Keep a model describable by its config: the expressions that its twin shows join the size equations."""

from growkit.couple.expressions import Expressions
from growkit.couple.holds import Cause, Hold
from growkit.couple.twin import Twin
from growkit.couple.values import Coupling, Equation
from growkit.trace.sizes import Arithmetic, Attribute, Traced, origin_of, plain


def tie_to_config(twin: Twin, coupling: Coupling) -> dict[str, str]:
    """Add the config's equations, and return for each eps attribute the config field that it comes from."""
    title = twin.builder.title
    by_config = Hold(Cause.FIXED_SIZE, f"{title} has no way to state another width")
    by_constant = Hold(Cause.CONSTANT, f"a constant that is derived from {title} depends on this width")
    coupling.guards += twin.guards
    equations = coupling.equations
    equations += [
        Equation(ratio, coupling.numbers[ratio.path], by_config) for ratio in ratios(twin, coupling)
    ]
    equations += [Equation(number.origin, plain(number), by_constant) for number in twin.constants]
    for name, shape in twin.shapes.items():
        leaf = coupling.leaves.get(name)
        fits = leaf is not None and [axis.size for axis in leaf.axes] == list(map(plain, shape))
        for axis, size in enumerate(shape):
            equations.append(
                Equation(leaf.axes[axis] if leaf and fits else plain(size), origin_of(size), by_config)
            )
    eps_fields = {}
    for path, number in twin.numbers.items():
        origin = origin_of(number)
        if isinstance(number, float) and not isinstance(origin, Attribute):
            coupling.fixed_eps.add(path)
        if (
            origin == Attribute(path)
            or path.endswith("config.num_labels")
            or coupling.numbers.get(path) != plain(number)
        ):
            continue
        if isinstance(number, int):
            equations.append(Equation(Attribute(path), origin, by_config))
        elif isinstance(origin, Attribute):
            eps_fields[path] = origin.path
        elif isinstance(number, Traced):
            equations.append(Equation(origin, plain(number), by_constant))
    return eps_fields


def ratios(twin: Twin, coupling: Coupling) -> list[Attribute]:
    """Fields such as `mlp_ratio`, which say how one width follows another and so keep their value."""
    sizes = [origin_of(size) for shape in twin.shapes.values() for size in shape]
    fields = Expressions(coupling).variables(*(size for size in sizes if isinstance(size, Arithmetic)))
    return [
        field
        for field in dict.fromkeys(fields)
        if isinstance(field, Attribute) and "ratio" in field.path.rpartition(".")[2]
    ]
