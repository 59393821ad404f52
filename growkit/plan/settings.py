"""Update the settings that built a model, where they can state what it has grown into."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from growkit.couple.config import ratios
from growkit.couple.expressions import Expressions
from growkit.couple.twin import Twin, build_twin
from growkit.couple.values import Coupling
from growkit.errors import TraceError, logger
from growkit.integrations.builders import Builder
from growkit.integrations.transformers import has_config
from growkit.plan.attributes import read_attributes
from growkit.plan.resizing import Resizing
from growkit.trace.attributes import is_eps, join
from growkit.trace.sizes import Attribute, Traced, origin_of, plain


def stale_note(builder: Builder, what: str = "the new widths") -> str:
    return (
        f"{builder.title} can't state {what}, so {builder.reader} would not rebuild this model; "
        "use growkit.save and growkit.load"
    )


def restated(
    model: nn.Module, builder: Builder, coupling: Coupling, plan: Resizing
) -> tuple[dict[str, tuple[Any, Any]], str | None]:
    """The further attributes that make the settings true, and a note if they are still not."""
    if not any(name.startswith(join(builder.path, "")) for name in plan.tensors):
        return {}, None
    parts = model.get_submodule(builder.path).modules()
    # A constructor that makes a transformers model may well fetch it.
    if not builder.binds and any(map(has_config, parts)):
        return {}, stale_note(builder)
    try:
        twin = build_twin(model, builder, bool(plan.outputs))
    except TraceError as error:
        logger.debug("%s", error)
        return {}, stale_note(builder)
    new = {path: value for path, (_, value) in plan.attributes.items()}
    found: dict[str, Any] | None = _solved(twin, coupling, plan, new)
    if found is None:
        return {}, stale_note(builder)
    eps = {path: value for path, value in new.items() if isinstance(value, float) and path in twin.numbers}
    fields = {getattr(origin_of(twin.numbers[path]), "path", None): value for path, value in eps.items()}
    stated = {
        path: fields[number.origin.path]
        for path, number in twin.numbers.items()
        if isinstance(number, Traced)
        and isinstance(number.origin, Attribute)
        and number.origin.path in fields
    }
    read = read_attributes(coupling) | {path for path in stated if _is_layer(model, path)}
    is_exact = None not in fields and all(new.get(p) == v for p, v in stated.items() if p in read or p in eps)
    found |= stated if is_exact else {}
    old = coupling.numbers
    changes = {path: (old[path], value) for path, value in found.items() if old.get(path, value) != value}
    return changes, None if is_exact else stale_note(builder, "the new eps of its norms")


def _is_layer(model: nn.Module, path: str) -> bool:
    owner, _, name = path.rpartition(".")
    return is_eps(name) and owner in dict(model.named_modules())


def _solved(twin: Twin, coupling: Coupling, plan: Resizing, new: Mapping[str, Any]) -> dict[str, int] | None:
    """The sizes that the constructor would leave behind, if some settings make it build the grown model."""
    old, expressions = coupling.numbers, Expressions(coupling)
    targets: list[tuple[Any, Any]] = [(field, old[field.path]) for field in ratios(twin, coupling)]
    for name, shape in twin.shapes.items():
        sizes = tuple(map(plain, shape))
        grown = plan.tensors[name].new_shape(sizes) if name in plan.tensors else sizes
        targets += zip(map(origin_of, shape), grown, strict=True)
    read = read_attributes(coupling)
    own = {path: n for path, n in twin.numbers.items() if old.get(path) == plain(n)}
    targets += [
        (origin_of(number), new.get(path, old[path]))
        for path, number in own.items()
        if (path in read and isinstance(number, int)) or (isinstance(number, float) and not is_eps(path))
    ]
    targets += [(number.origin, plain(number)) for number in twin.constants]
    growth = _fields(expressions, targets)
    value = expressions.value
    if (
        any(name.startswith(join(twin.builder.path, "")) for name in plan.tensors.keys() - twin.shapes.keys())
        or not all(math.isclose(value(origin, growth), target) for origin, target in targets)
        or not all(g.compare(value(g.left, growth), value(g.right, growth)) for g in twin.guards)
    ):
        return None
    sizes_of = {p: n.origin for p, n in own.items() if isinstance(n, Traced) and isinstance(n, int)}
    sizes_of |= {field.path: field for field in growth}
    return {path: int(value(origin, growth)) for path, origin in sizes_of.items()}


def _fields(expressions: Expressions, targets: Collection[tuple[Any, Any]]) -> dict[Any, int]:
    """Solve for one field at a time, from an expression in which it is the only unknown one."""
    growth: dict[Any, int] = {}
    waiting = [(origin, target, expressions.slope(origin)) for origin, target in dict.fromkeys(targets)]
    while waiting := [item for item in waiting if item[2].keys() - growth.keys()]:
        origin, target, slope = min(waiting, key=lambda item: len(item[2].keys() - growth.keys()))
        field, *others = (field for field in slope if field not in growth)
        growth |= dict.fromkeys(others, 0)
        before = expressions.value(origin, growth)
        rate = expressions.value(origin, {**growth, field: 1}) - before or slope[field]
        growth[field] = round((target - before) / rate)
    return growth
