"""Work out which parameter each state of a stored optimizer is for. Most have numbers in place of names."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError

Shapes = Mapping[str, torch.Size]
# For each group and each place in it, the parameters that could be there: none if it is not the model's.
Candidates = list[list[list[str]]]
# These have the shape of their parameter, whatever else the state holds.
_MOMENTA = ("exp_avg", "momentum_buffer")


def names_in(group: Mapping[str, Any]) -> list[str] | None:
    """The names that a group has for its parameters. torch.distributed.checkpoint has them as `params`."""
    names = group.get("param_names", group["params"])
    return names if len(names) == len(group["params"]) and all(isinstance(n, str) for n in names) else None


def match(
    stored: Mapping[str, Any],
    place: str,
    model: nn.Module,
    others: Sequence[Shapes],
    new: Collection[str] = (),
) -> Candidates | None:
    """The candidates for each state, or None if the optimizer is another model's.

    If neither is clear, refuse.

    `others` are the other models in the file. `new` are the parameters that
    the model's last growth added to, which may be all that the run trained.
    """
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    groups = stored["param_groups"]
    states = [[stored["state"].get(key, {}) for key in group["params"]] for group in groups]
    if not _is_all_of(states, shapes) and any(_is_all_of(states, other) for other in others):
        return None
    names = list(map(names_in, groups))
    if None not in names and (found := _by_names([own or [] for own in names], states, shapes)):
        return found
    tensors = [t for own in states for state in own for t in state.values() if torch.is_tensor(t) and t.ndim]
    telling = {t.shape for t in tensors if t.ndim > 1} or {t.shape for t in tensors}
    if found := _by_shapes(groups, states, model, new):
        return found
    if telling.isdisjoint(shapes.values()):
        return None
    raise CheckpointError(
        f"the state of {place or 'the optimizer'} does not fit the model's parameters, or only in part; name "
        "the whole model with --model, make the optimizer from named_parameters(), or write the weights "
        "alone to a .safetensors file"
    )


def _fits(state: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Factored second moments lack an axis, or have one of size one."""
    if momenta := [state[key] for key in _MOMENTA if torch.is_tensor(state.get(key))]:
        return momenta[0].shape == shape
    tensors = {k: v.shape for k, v in state.items() if isinstance(v, torch.Tensor) and v.ndim}
    factors = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}
    factors |= {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    return all(own == factors.get(key, shape) for key, own in tensors.items() if key != "step")


def _is_all_of(states: list[list[Any]], shapes: Shapes) -> bool:
    is_as_many = sum(map(len, states)) == len(shapes)
    return is_as_many and _in_order(states, [list(shapes)] * len(states), shapes) is not None


def _by_names(names: list[list[str]], states: list[list[Any]], shapes: Shapes) -> Candidates | None:
    """A name may have a wrapper's prefix, or lack the path of the part whose `named_parameters` gave it."""
    pairs = [list(zip(*group, strict=True)) for group in zip(names, states, strict=True)]

    def with_prefix(name: str, state: Any, prefix: str) -> list[str]:
        own = name.removeprefix(prefix)
        return [own] if name.startswith(prefix) and own in shapes and _fits(state, shapes[own]) else []

    prefixes = Counter(
        prefix
        for group in pairs
        for name, state in group
        for prefix in ("", *(name[: end + 1] for end, letter in enumerate(name) if letter == "."))
        if with_prefix(name, state, prefix)
    )
    prefix = max(prefixes, key=prefixes.__getitem__, default="")
    certain = [[with_prefix(name, state, prefix) for name, state in group] for group in pairs]
    free = dict(shapes)
    for name in (name for group in certain for own in group for name in own):
        if free.pop(name, None) is None:
            return None
    found = [
        [
            own or [other for other in free if other.endswith(f".{name}") and _fits(state, free[other])]
            for own, (name, state) in zip(places, group, strict=True)
        ]
        for places, group in zip(certain, pairs, strict=True)
    ]
    # A state that is left without a parameter may be for one that is left without a state.
    unnamed = free.keys() - {name for group in found for own in group for name in own}
    strays = (
        s
        for places, group in zip(found, states, strict=True)
        for own, s in zip(places, group, strict=True)
        if not own
    )
    is_clear = not any(_fits(state, shapes[name]) for state in strays for name in unnamed)
    return found if is_clear and any(map(any, found)) else None


def _by_shapes(
    groups: list[Any], states: list[list[Any]], model: nn.Module, new: Collection[str]
) -> Candidates | None:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    flat = [state for group in states for state in group]
    distinct = set(shapes.values())
    strangers = {
        index for index, state in enumerate(flat) if not any(_fits(state, shape) for shape in distinct)
    }
    if not strangers and len(flat) <= len(shapes):
        orders = [trained, list(shapes), sorted(shapes)]
        if sizes := {shapes[name] for name in new}:
            # `freeze_old` trains the new parameters, and maybe some of other kinds, such as a head.
            orders += [list(new), [name for name in shapes if name in new or shapes[name] not in sizes]]
        in_any_order = [
            [[name for name in shapes if _fits(state, shapes[name])] for state in own] for own in states
        ]
        return _in_some_order(groups, states, model, orders) or in_any_order
    # Beside all of the model's parameters it has others, such as a loss's.
    found = []
    for order in (trained, list(shapes)):
        extra = len(flat) - len(order)
        for outside in (strangers, set(range(extra)), set(range(len(order), len(flat)))):
            numbers = iter(range(len(flat)))
            is_own = [[next(numbers) not in outside for _ in own] for own in states]
            inside = [
                [s for s, keep in zip(*pair, strict=True) if keep]
                for pair in zip(states, is_own, strict=True)
            ]
            if len(outside) == extra and (candidates := _in_some_order(groups, inside, model, [order])):
                spread = [
                    [own.pop(0) if keep else [] for keep in keeps]
                    for own, keeps in zip(candidates, is_own, strict=True)
                ]
                found += [spread] * (spread not in found)
    return found[0] if len(found) == 1 else None


def _in_some_order(
    groups: list[Any], states: list[list[Any]], model: nn.Module, orders: list[list[str]]
) -> Candidates | None:
    """The first reading that leaves no doubt, or else the first that fits."""
    shapes, found = {name: parameter.shape for name, parameter in model.named_parameters()}, []
    for order in orders:
        for pools in _pools(groups, order, model):
            if candidates := _in_order(states, pools, shapes):
                found.append(candidates)
                if all(len(names) == 1 for group in candidates for names in group):
                    return candidates
    return found[0] if found else None


def _pools(groups: list[Any], order: list[str], model: nn.Module) -> Iterator[list[list[str]]]:
    """What each group may hold: anything, or else what one of the usual rules of weight decay gives it."""
    yield [order] * len(groups)
    if len({bool(group.get("weight_decay")) for group in groups}) == 2:
        vectors = {name for name in order if model.get_parameter(name).ndim < 2}
        biases = {name for name in order if name.endswith("bias")}
        norms = {
            name for name in vectors if "Norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__
        }
        for exempt in (vectors, biases, biases | norms, norms):
            yield [[n for n in order if (n in exempt) != bool(group.get("weight_decay"))] for group in groups]


def _in_order(states: list[list[Any]], pools: list[list[str]], shapes: Shapes) -> Candidates | None:
    """The candidates if each group keeps the order of its pool.

    A parameter that is certain in one place is in no other.
    """
    by_shape = [[{s for s in set(shapes.values()) if _fits(state, s)} for state in own] for own in states]
    certain: dict[str, int] = {}
    while True:
        candidates = []
        for index, (places, pool) in enumerate(zip(by_shape, pools, strict=True)):
            pool = [name for name in pool if certain.get(name, index) == index]
            sizes = [shapes[name] for name in pool]
            first, last = _earliest(places, sizes), _earliest(places[::-1], sizes[::-1])
            if first is None or last is None:
                return None
            spans = zip(places, first, last[::-1], strict=True)
            candidates.append(
                [[n for n in pool[a : len(pool) - b] if shapes[n] in fit] for fit, a, b in spans]
            )
        known = [(names[0], i) for i, group in enumerate(candidates) for names in group if len(names) == 1]
        if len(dict(known)) < len(known):
            return None
        if dict(known) == certain:
            return candidates
        certain = dict(known)


def _earliest(places: list[set[torch.Size]], sizes: list[torch.Size]) -> list[int] | None:
    remaining = enumerate(sizes)
    found = [next((index for index, size in remaining if size in fitting), -1) for fitting in places]
    return None if -1 in found else found
