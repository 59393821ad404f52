"""Which of a target's settings are sizes, which growth takes over, and which belong to the function."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

from growkit.errors import Attempt, RequestError, refusing
from growkit.integrations import targets
from growkit.integrations.transformers import has_config
from growkit.settings.names import name_of, words
from growkit.trace import attributes
from growkit.trace.attributes import is_eps, join

# How many times a constant may change, as a power of how many times a width does.
_POWERS = (-1, -0.5, 0.5, 1)


class Target(NamedTuple):
    """A model of the shape to grow into."""

    module: nn.Module
    # For transformers: the fields in which the module's config is not the source's, and those of the user's
    # target that were left at the source's value. Otherwise None.
    fields: dict[str, Any] | None = None
    passed_over: dict[str, Any] | None = None

    def with_fields(self, source: nn.Module, fields: Mapping[str, Any]) -> "Target":
        changed = {**(self.fields or {}), **fields}
        return self._replace(module=targets.built_with(source, changed), fields=changed)


def target_for(source: nn.Module, given: Any) -> Target:
    """Return what `source` has to become. Of a transformers config, only the sizes count."""
    given = targets.open_target(given, source)
    config: Any = given.config if isinstance(given, nn.Module) and has_config(given) else given
    if isinstance(config, nn.Module):
        return Target(config)
    if not has_config(source):
        raise RequestError(f"the target is a transformers model, and {type(source).__name__} is not")
    own, theirs = targets.fields_of(source.config), targets.fields_of(config)
    differing = {name: value for name, value in theirs.items() if own.get(name, value) != value}
    fields = {n: value for n, value in differing.items() if not targets.stays_with_source(n, own[n], value)}
    with refusing(RequestError, f"{type(source).__name__} can't be built with the target's sizes"):
        module = targets.built_with(source, fields)
        is_kin = type(config) is type(source.config) or _has_shapes_of(module, config)
    if not is_kin:
        raise RequestError(
            f"the target is a {config.model_type} model, whose layers the source does not have"
        )
    sizes = _shapes(module)
    # A field is a size if the shapes change when it is put back. A number of heads may shape no tensor.
    for name in [name for name in fields if not words(name) & {"head", "heads"}]:
        with Attempt(f"building with the source's {name}"):
            others = {key: value for key, value in fields.items() if key != name}
            if _shapes(rebuilt := targets.built_with(source, others)) == sizes:
                module, fields = rebuilt, others
    return Target(module, fields, {name: value for name, value in differing.items() if name not in fields})


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def _has_shapes_of(module: nn.Module, config: Any) -> bool:
    return targets.base_shapes(config) <= {parameter.shape for parameter in module.parameters()}


def adopted(
    source: nn.Module, target: Target, decided: Collection[str], moves: Collection[tuple[int, int]]
) -> dict[str, tuple[Any, Any]]:
    """Return the attributes that take the target's value, each with its old value and its new.

    Those are the `decided` ones, the config's sizes, any integer that moves as a width does, and any
    constant that moves as a power of one, such as an attention scale. `moves` has the widths' old and new.
    """
    old, new = attributes.numbers(source), attributes.numbers(target.module)
    scales = {(after / before) ** power for before, after in moves if before for power in _POWERS}

    def follows(path: str) -> bool:
        if isinstance(old[path], float) and isinstance(new[path], float) and old[path]:
            is_scale = any(math.isclose(new[path] / old[path], scale) for scale in scales)
            return "ratio" in words(path) or (is_scale and not words(path) & {"p", "drop", "dropout"})
        return path in decided or (old[path], new[path]) in moves

    differing = [path for path in old if new.get(path, old[path]) != old[path]]
    edits = {
        path: (old[path], new[path]) for path in differing if not is_eps(name_of(path)) and follows(path)
    }
    for field, value in (target.fields or {}).items():
        if field in (own := targets.fields_of(source.config)) and own[field] != value:
            edits = {path: edit for path, edit in edits.items() if not path.startswith(f"config.{field}.")}
            edits[f"config.{field}"] = own[field], value
    return edits


def differences(grown: nn.Module, target: nn.Module) -> list[str]:
    """Name the classes and plain attributes in which two models of one shape differ, once for each name."""
    found: dict[str, str] = {}
    theirs = dict(attributes.walk(target))
    for path, module in attributes.walk(grown):
        other = theirs.get(path, module)
        if type(other) is not type(module):
            kinds = type(module).__name__, type(other).__name__
            found.setdefault(str(kinds), f"{path} is a {kinds[0]}, and a {kinds[1]} in the target")
        for name, value in vars(module).items():
            wanted = vars(other).get(name, value)
            if name[0] != "_" and name != "training" and _is_plain(value, wanted) and value != wanted:
                found.setdefault(
                    name, f"{join(path, name)} is {value!r:.40}, and {wanted!r:.40} in the target"
                )
    return list(found.values())


def _is_plain(*values: Any) -> bool:
    return all(
        _is_plain(*value)
        if type(value) in (tuple, list)
        else type(value) in (int, float, bool, str, type(None))
        for value in values
    )
