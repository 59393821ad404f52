"""An optimizer's `state_dict` in a form that growth can carry. It has numbers where the parameters were."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, some
from growkit.plan.change import Change

Shapes = Mapping[str, torch.Size]
# For each group and each place in it, the parameters that could be there.
Candidates = list[list[list[str]]]


def is_optimizer_state(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, Mapping) else None
    return (
        isinstance(groups, list)
        and isinstance(value.get("state"), Mapping)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)
    )


class StoredOptimizer:
    def __init__(self, stored: Mapping[str, Any], model: nn.Module, candidates: Candidates) -> None:
        parameters, taken = dict(model.named_parameters()), set[str]()
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Any, Any] = {}
        self._doubts = [names for group in candidates for names in group if len(names) > 1]
        self._lengths = [len(places) for places in candidates]
        self._is_sorted, self._prefix = False, ""
        for group, places in zip(stored["param_groups"], candidates, strict=True):
            chosen = []
            for number, names in zip(group["params"], places, strict=True):
                chosen.append(next((name for name in names if name not in taken), names[0]))
                taken.add(chosen[-1])
                if number in stored["state"]:
                    self.state[parameters[chosen[-1]]] = stored["state"][number]
            self._is_sorted |= chosen != [name for name in parameters if name in chosen]
            if group.get("param_names"):
                self._prefix = group["param_names"][0].removesuffix(chosen[0])
            self.param_groups.append({**group, "params": [parameters[name] for name in chosen]})

    def step(self) -> None:
        raise NotImplementedError("a stored optimizer is only carried")

    def check(self, change: Change) -> None:
        """It doesn't matter which of two parameters a state is for, if they grow alike."""
        for names in self._doubts:
            places = {
                tuple(
                    (axis.axis, *axis.new_positions()) for axis in sorted(growth.axes, key=lambda a: a.axis)
                )
                if (growth := change.tensors.get(name))
                else ()
                for name in names
            }
            if change.layers or len(places) > 1:
                raise CheckpointError(
                    f"can't tell which of {some(names, 3)} a part of the optimizer's state is for; make the "
                    "optimizer from named_parameters(), or grow in Python with optimizer="
                )

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """In the order in which the same code would list the grown model's parameters."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        ordered = sorted(names, key=names.__getitem__) if self._is_sorted else list(names)
        ranks = {parameter: rank for rank, parameter in enumerate(ordered)}
        numbers: dict[nn.Parameter, int] = {}
        groups = []
        for group, length in zip(self.param_groups, self._lengths, strict=True):
            members = group["params"]
            members = sorted(members, key=ranks.__getitem__) if len(members) > length else members
            groups.append({**group, "params": [numbers.setdefault(p, len(numbers)) for p in members]})
            if "param_names" in group:
                groups[-1]["param_names"] = [self._prefix + names[parameter] for parameter in members]
        state = {number: self.state[p] for p, number in numbers.items() if self.state.get(p)}
        return {"state": state, "param_groups": groups}


def candidates_for(stored: Mapping[str, Any], model: nn.Module) -> Candidates | None:
    """None if the state is not this model's. A group lists parameters in the model's order, or by name."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    groups = stored["param_groups"]
    states = [[stored["state"].get(number, {}) for number in group["params"]] for group in groups]
    if all("param_names" in group for group in groups):
        named = [[[_own_name(str(name), shapes)] for name in group["param_names"]] for group in groups]
        pairs = (
            pair for own, places in zip(states, named, strict=True) for pair in zip(own, places, strict=True)
        )
        return named if all(name in shapes and _fits(s, shapes[name]) for s, (name,) in pairs) else None
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    found = []
    for order in (trained, list(shapes), sorted(shapes)):
        for pools in _pools(groups, order, shapes):
            if candidates := _narrowed(states, pools, shapes):
                found.append(candidates)
                if all(len(names) == 1 for group in candidates for names in group):
                    return candidates
    return found[0] if found else None


def _own_name(name: str, shapes: Shapes) -> str:
    while name not in shapes and "." in name:
        name = name.partition(".")[2]
    return name


def _pools(groups: list[Any], order: list[str], shapes: Shapes) -> Iterator[list[list[str]]]:
    """What each group may hold: anything, or else what one of the usual rules of weight decay gives it."""
    yield [order] * len(groups)
    if len({bool(group.get("weight_decay")) for group in groups}) == 2:
        for exempt in ({n for n in order if len(shapes[n]) < 2}, {n for n in order if n.endswith("bias")}):
            yield [[n for n in order if (n in exempt) != bool(group.get("weight_decay"))] for group in groups]


def _fits(state: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Factored second moments lack an axis, or have one of size one."""
    tensors = {k: v.shape for k, v in state.items() if isinstance(v, torch.Tensor) and v.ndim}
    factors = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}
    factors |= {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    return all(own == factors.get(key, shape) for key, own in tensors.items() if key != "step")


def _narrowed(states: list[list[Any]], pools: list[list[str]], shapes: Shapes) -> Candidates | None:
    """A parameter that is certain in one place is in no other."""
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
