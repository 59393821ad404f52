"""Compare a model with one that was rebuilt, part by part."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from growkit.errors import Attempt
from growkit.plan.change import Change, renamed_by
from growkit.sources import layers
from growkit.sources.edits import Edits, is_setting, module_at
from growkit.sources.examples import example_for
from growkit.torch_private import buffers_of, children_of, forward_hooks_of, is_persistent, pre_hooks_of
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.restore import restoring
from growkit.trace.tensors import first_names, named_tensors
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import Reference


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {n: c for n, c in children_of(module).items() if c is not None and n != "parametrizations"}


def other_layers(
    model: nn.Module, rebuilt: nn.Module, path: str = ""
) -> Iterator[tuple[str, nn.Module | None]]:
    """The outermost places where the model has another class of layer than `rebuilt`, or none."""
    ours, theirs = _children(model), _children(rebuilt)
    for name in ours | theirs:
        own, other = ours.get(name), theirs.get(name)
        if own is None or other is None or not _is_same_kind(own, other):
            yield join(path, name), own
        else:
            yield from other_layers(own, other, join(path, name))


def _is_same_kind(own: nn.Module, other: nn.Module) -> bool:
    if type_before_parametrizations(own) is not type_before_parametrizations(other):
        return False
    if isinstance(own, nn.Sequential) or layers.describe(own) is None:
        return True
    # A standard layer may have lost or gained its bias, or lost a reparametrisation.
    has_bias = [getattr(layer, "bias", None) is not None for layer in (own, other)]
    return (
        has_bias[0] == has_bias[1]
        and layers.reparametrisations(other).keys() <= layers.reparametrisations(own).keys()
    )


def other_reparametrisations(model: nn.Module, rebuilt: nn.Module) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for path, module in attributes.walk(model):
        if (own := layers.reparametrisations(module)) and (other := module_at(rebuilt, path)) is not None:
            found |= {
                join(path, n): way for n, way in own.items() if n not in layers.reparametrisations(other)
            }
    return found


def other_tensors(model: nn.Module, rebuilt: nn.Module) -> dict[str, str]:
    """Stored tensors of another shape or tie, each with its first name."""
    ours, theirs, first, other_first = (
        model.state_dict(),
        rebuilt.state_dict(),
        first_names(model),
        first_names(rebuilt),
    )
    return {
        name: first[name]
        for name in ours
        if name in theirs and name in first and name in other_first
        if ours[name].shape != theirs[name].shape or first[name] != other_first[name]
    }


def _pairs(model: nn.Module, rebuilt: nn.Module) -> Iterator[tuple[attributes.Owner, Any]]:
    for owner in attributes.owners(model):
        try:
            other = attributes.read(rebuilt, owner.path)
        except (LookupError, ValueError):
            continue
        if hasattr(other, "__dict__"):
            yield owner, other


def other_settings(model: nn.Module, rebuilt: nn.Module) -> dict[str, Any]:
    found = {}
    for (path, thing, _), other in _pairs(model, rebuilt):
        # Where a table that is not stored has been extended in use, its length is no setting.
        is_cache = isinstance(thing, nn.Module) and any(
            getattr(buffer, "shape", None) != getattr(getattr(other, name, None), "shape", None)
            for name, buffer in buffers_of(thing).items()
            if not is_persistent(thing, name)
        )
        for name, value in vars(thing).items() if not is_cache else ():
            if is_setting(name) and name in vars(other):
                with suppress(layers.NotPlain):
                    own = layers.encode_value(value)
                    if not _is_equal(own, layers.encode_value(vars(other)[name])):
                        found[join(path, name)] = own
    return found


def _is_equal(a: Any, b: Any, depth: int = 6) -> bool:
    """False if in doubt. Layers and configs are compared where they stand themselves."""
    if a is b or (isinstance(a, nn.Module) or attributes.is_config(a)):
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and torch.equal(a.cpu(), b.to("cpu", a.dtype))
    if isinstance(a, dict) and isinstance(b, dict) and depth:
        return a.keys() == b.keys() and all(_is_equal(a[key], b[key], depth - 1) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and depth:
        return len(a) == len(b) and all(_is_equal(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    if isinstance(a, partial) and isinstance(b, partial):
        return _is_equal([a.func, a.args, a.keywords], [b.func, b.args, b.keywords], depth)
    is_simple = isinstance(a, int | float | str | set | torch.dtype) and isinstance(
        b, int | float | str | set | torch.dtype
    )
    return is_simple and (a == b or (a != a and b != b))


def doubts(model: nn.Module, rebuilt: nn.Module) -> Iterator[str]:
    """Whatever else differs or can't be compared, such as hooks and functions. Only a run can judge these."""
    stored, theirs = model.state_dict().keys(), named_tensors(rebuilt)
    yield from (
        n for n, t in named_tensors(model).items() if n not in stored and not _is_equal(t, theirs.get(n))
    )
    for (path, thing, items), other in _pairs(model, rebuilt):
        own, others = dict(items), vars(other)
        if isinstance(thing, nn.Module):
            for hooks_of in (forward_hooks_of, pre_hooks_of):
                if not _is_equal(list(hooks_of(thing).values()), list(hooks_of(other).values())):
                    yield join(path, "hooks")
        for name, value in own.items():
            is_bookkeeping = name.startswith("_growkit") or "name_or_path" in name
            if not is_bookkeeping and not _is_equal(value, others.get(name)):
                yield join(path, name)


def same_weights(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu().contiguous().flatten().view(torch.uint8)

    return ours.keys() == theirs.keys() and all(
        _is_equal(tensor, theirs[key])
        or torch.equal(raw(tensor), raw(theirs[key]))  # NaN is not equal to itself.
        for key, tensor in ours.items()
    )


def edits_to_grown_parts(model: nn.Module, changes: Sequence[Change]) -> Edits:
    """Find where the model is not as its growths left it. This needs no second model."""
    edits, first, tensors = Edits(), first_names(model), model.state_dict()
    numbers = attributes.numbers(model)
    sizes = {
        (renamed_by(changes[number:], name), axis.axis): axis.new_size
        for number, change in enumerate(changes, 1)
        for name, growth in change.tensors.items()
        for axis in growth.axes
    }
    values = {
        renamed_by(changes[number:], path): new
        for number, change in enumerate(changes, 1)
        for path, (_, new) in change.attributes.items()
    }
    replaced = []
    for (name, axis), size in sizes.items():
        if name not in first:
            edits.outdated.append(name)
            replaced.append(name.rpartition(".")[0])
        elif name in tensors and tensors[name].shape[axis : axis + 1] != (size,):
            edits.tensors |= {twin: first[name] for twin in first if first[twin] == first[name]}
    for path, value in values.items():
        if numbers.get(path, ...) != value:
            edits.outdated.append(path)
            if path in numbers and not path.endswith("num_labels"):
                edits.settings[path] = numbers[path]
    for path in (
        renamed_by(changes[n:], path) for n, change in enumerate(changes, 1) for path in change.hooked
    ):
        if (layer := module_at(model, path)) is None or not forward_hooks_of(layer):
            edits.outdated.append(path)
            replaced.append(path)
    for path in replaced:
        while (above := module_at(model, path.rpartition(".")[0])) is None or (
            not isinstance(above, nn.Sequential) and layers.describe(above)
        ):
            path = path.rpartition(".")[0]
            if not path:
                break
        if path and ((layer := module_at(model, path)) is None or layers.describe(layer)):
            edits.layers[path] = None if layer is None else layers.describe(layer)
    edits.reparametrised = {
        join(path, name): way
        for path in replaced
        if (layer := module_at(model, path)) is not None
        for name, way in layers.reparametrisations(layer).items()
        if way[0] != "other"
    }
    # The shapes of what stands for a reparametrised weight are not in the steps.
    edits.tensors |= {
        key: first[key]
        for name in edits.reparametrised
        for key in tensors
        if key in first and key.startswith(name.rpartition(".")[0] + ".")
    }
    edits.outdated = list(dict.fromkeys(edits.outdated))
    return edits


def are_built_alike(model: nn.Module, rebuilt: nn.Module) -> bool:
    """Whether two models are known to compute the same if they have the same weights."""
    if type(model) is not type(rebuilt) or any(other_layers(model, rebuilt)):
        return False
    # A config names the version that wrote it, has a hash of itself, and a section for transformers.js.
    idle = ("transformers_version", "_original_object_hash", "transformers.js_config")
    found = (*other_settings(model, rebuilt), *doubts(model, rebuilt))
    return all(path.endswith(idle) for path in found)


def has_code(model: nn.Module, doubts: list[str]) -> bool:
    places = (doubt.rpartition(".") for doubt in doubts)
    return any(
        name == "hooks" or callable(getattr(module_at(model, path), name, None)) for path, _, name in places
    )


def computes_the_same(model: nn.Module, rebuilt: nn.Module, if_unknown: bool = False) -> bool:
    """`if_unknown` is the answer if no input is known that `rebuilt` runs on. It is changed on the way."""
    rebuilt.to(next(model.parameters()).device)
    with Attempt("running the rebuilt model") as attempt:
        reference = Reference(rebuilt, example := promote(rebuilt, example_for(rebuilt)))
    if attempt.error:
        return if_unknown
    with restoring(model), Attempt("running the model beside the rebuilt one"):
        promote(model, example)
        return reference.difference(model, []) <= TOLERANCES[torch.float32]
    return False
