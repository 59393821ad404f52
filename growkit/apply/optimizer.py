"""Carry optimizers through growth. Each stays the same object, so an attached scheduler goes on working."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import compress, takewhile
from typing import Any

import torch
from torch import nn

from growkit.apply.averages import grow_average
from growkit.apply.derived_state import derived_state, unmovable
from growkit.apply.optimizer_state import Carrier, State, StateKind, has_tensors, inherited, kind_of
from growkit.apply.parameter_order import with_new
from growkit.errors import RequestError
from growkit.integrations import optimizers
from growkit.plan.change import Change
from growkit.plan.derived import Derived
from growkit.plan.resizing import Resizing

Parameters = Mapping[str, nn.Parameter]
Group = dict[str, Any]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "step") and not isinstance(value, type)


def _with_inner(given: Any) -> list[Any]:
    """The optimizers, each after those that it wraps."""
    found: dict[int, Any] = {}
    seen: set[int] = set()

    def visit(optimizer: Any) -> None:
        seen.add(id(optimizer))
        for value in vars(optimizer).values():
            for inner in value.values() if isinstance(value, dict) else _listed(value):
                if id(inner) not in seen and _is_optimizer(inner):
                    visit(inner)
        found[id(optimizer)] = optimizer

    for optimizer in _listed(given):
        visit(optimizer)
    return list(found.values())


def _parameters(optimizer: Any) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _derived(step: Resizing) -> dict[str, Derived]:
    return step.derived if isinstance(step, Change) else {}


class _Table:
    """An optimizer's attribute with an entry for each parameter: its `state`, or a list of slow weights."""

    def __init__(self, optimizer: Any, name: str, entries: Mapping[Any, Any]) -> None:
        self.optimizer, self.name, self.holder = optimizer, name, vars(optimizer)[name]
        self.is_bare = not all(isinstance(entry, dict) for entry in entries.values())
        self.states: dict[Any, State] = {p: {name: e} if self.is_bare else e for p, e in entries.items()}
        self.kind = cache(partial(kind_of, states=dict(self.states)))
        self.groups = {p: group for group in optimizer.param_groups for p in group["params"]}

    def carrier(self, parameter: nn.Parameter, name: str, step: Resizing) -> Carrier:
        group = self.groups.get(parameter, {})
        return Carrier(self.optimizer, group, tuple(parameter.shape), step.tensors[name], self.kind)

    def carry(self, old: Parameters, new: Parameters, step: Resizing) -> None:
        before = {name: self.states.pop(p) for name, p in old.items() if p in self.states}

        def as_weights(name: str, key: str) -> torch.Tensor:
            needed = (n for n in (name, step.tensors[name].scaled_by) if n)
            averages = {n: before[n][key] if key in before.get(n, ()) else old[n] for n in needed}
            return grow_average(name, averages, new[name], step)

        for name, state in before.items():
            if state and name in step.tensors:
                state = self.carrier(old[name], name, step).carry(state, partial(as_weights, name))
            if name in new and name not in _derived(step):
                self.states[new[name]] = state
        for name, derived in _derived(step).items():
            if state := derived_state(derived, {n: before.get(n, {}) for n in derived.sources}, self.kind):
                self.states[new[name]] = state

    def write(self) -> None:
        for parameter in _parameters(self.optimizer) if self.is_bare else ():
            if parameter not in self.states and parameter not in self.groups:
                is_weights = self.kind(self.name) is StateKind.WEIGHTS
                self.states[parameter] = {self.name: parameter.detach() * is_weights}
        entries = {p: state[self.name] if self.is_bare else state for p, state in self.states.items()}
        if isinstance(self.holder, dict):
            for key in [key for key in self.holder if isinstance(key, torch.Tensor)]:
                del self.holder[key]
            self.holder.update(entries)
        elif isinstance(self.holder[0], list):
            self.holder[:] = [[entries[p] for p in group["params"]] for group in self.optimizer.param_groups]
        else:
            self.holder[:] = [entries[p] for p in _parameters(self.optimizer)]


def _entries(name: str, value: Any, parameters: list[nn.Parameter]) -> dict[Any, Any] | None:
    """By parameter, if the value is a table."""
    if isinstance(value, dict):
        entries = {key: entry for key, entry in value.items() if isinstance(key, torch.Tensor)}
        return entries if name == "state" or has_tensors(list(entries.values())) else None
    if not isinstance(value, list):
        return None
    flat = [item for part in value for item in (part if isinstance(part, list) else [part])]
    is_parallel = len(flat) == len(parameters) and all(
        isinstance(item, torch.Tensor) and item.shape == p.shape and item is not p
        for item, p in zip(flat, parameters, strict=True)
    )
    return dict(zip(parameters, flat, strict=True)) if flat and is_parallel else None


def _tables(given: Any) -> Iterator[_Table]:
    everyone = _with_inner(given)
    groups = [group for optimizer in everyone for group in optimizer.param_groups]
    seen = {id(value) for group in groups for value in (group, group["params"])}
    for optimizer in everyone:
        for name, value in vars(optimizer).items():
            if id(value) in seen or value is optimizer.param_groups or name == "defaults":
                continue
            seen.add(id(value))
            rest = value
            if (entries := _entries(name, value, _parameters(optimizer))) is not None:
                yield _Table(optimizer, name, entries)
                rest = None
            if isinstance(value, dict):
                rest = [entry for key, entry in value.items() if key not in (entries or ())]
            if has_tensors(rest):
                raise RequestError(
                    f"can't carry {type(optimizer).__name__}: growkit can't tell how its {name!r} should "
                    "grow; make a new optimizer after the growth"
                )


def state_tables(given: Any) -> list[dict[Any, State]]:
    """The states by parameter of the optimizers, if any, and of those inside them.

    Each state is the live one.
    """
    tables = list(_tables(given)) if given is not None else []
    if bare := [table for table in tables if table.is_bare]:
        raise RequestError(
            f"can't carry {type(bare[0].optimizer).__name__}'s {bare[0].name!r} under FSDP; make a new "
            "optimizer after the growth"
        )
    return [table.states for table in tables]


def check_optimizer(given: Any, parameters: Parameters, step: Resizing) -> None:
    """Refuse, before anything has changed, what can't be carried. `given` is one optimizer, or several."""
    for optimizer in _listed(given):
        if not _is_optimizer(optimizer):
            raise RequestError(
                f"optimizer must be an optimizer or a list of them, not {type(optimizer).__name__}"
            )
        if set(_parameters(optimizer)).isdisjoint(parameters.values()):
            raise RequestError(
                f"the optimizer {type(optimizer).__name__} has none of this model's parameters; "
                "pass the one that trains this model"
            )
    for optimizer in _with_inner(given):
        settings = [value for group in optimizer.param_groups for k, value in group.items() if k != "params"]
        if isinstance(optimizer, torch.optim.LBFGS) or has_tensors(settings):
            raise RequestError(
                f"can't carry {type(optimizer).__name__}: its state spans several parameters; "
                "make a new optimizer after the growth"
            )
    for table in _tables(given):
        for name in step.tensors:
            state = table.states.get(parameters.get(name))
            if state and (key := table.carrier(parameters[name], name, step).unknown(state)):
                raise RequestError(
                    f"can't carry {type(table.optimizer).__name__}'s state {key!r}: growkit can't tell how "
                    f"it should grow with {name}; make a new optimizer after the growth"
                )
        for derived in _derived(step).values():
            _check_derived(table, parameters, derived)


def _check_derived(table: _Table, parameters: Parameters, derived: Derived) -> None:
    outline = nn.Parameter(torch.empty(derived.shape, device="meta"))
    for name in (name for name in derived.sources if parameters.get(name) in table.groups):
        key = unmovable(table.states.get(parameters[name], {}), parameters[name].shape, table.kind)
        if key or not optimizers.accepts(table.optimizer, outline, None):
            why = (
                f"its state {key!r} has no entry for each weight" if key else "it takes no stack of matrices"
            )
            raise RequestError(
                f"can't carry {type(table.optimizer).__name__} from {name} to its experts: {why}; "
                "make a new optimizer after the growth"
            )


def carry_optimizer(
    given: Any,
    old: Parameters,
    new: Parameters,
    step: Resizing,
    model: nn.Module | None = None,
    source_of: Callable[[str], str] = str,
) -> None:
    """For added layers: `model` is the grown one, and `source_of` names what a parameter is a copy of."""
    everyone, tables = _with_inner(given), list(_tables(given))
    for table in tables:
        table.carry(old, new, step)
    names = {parameter: name for name, parameter in old.items()}
    homes = [(o, g, p, names[p]) for o in everyone for g in o.param_groups for p in g["params"] if p in names]
    successors, gone = (
        {p: new[n] for n, p in old.items() if n in new},
        {old[n] for n in old.keys() - new.keys()},
    )
    for group in (group for optimizer in everyone for group in optimizer.param_groups):
        _drop(group, gone)
        group["params"][:] = [successors.get(parameter, parameter) for parameter in group["params"]]
    adopted, derived = [], _derived(step)
    for name in (name for name in new if name not in old):
        own = [home for home in homes if home[3] in derived[name].sources] if name in derived else []
        adopted += _adopt(own or homes, name, new[name], model)
    for group in {id(group): group for group in adopted}.values():
        _put_in_order(group, new, old, source_of)
    for table in tables:
        table.write()
    admit(given, {new[name]: new[source_of(name)] for name in new if name not in old and name not in derived})
    for optimizer in everyone:
        optimizers.refresh(optimizer)


def _drop(group: Group, parameters: set[nn.Parameter]) -> None:
    kept = [parameter not in parameters for parameter in group["params"]]
    for key in group.keys() & {"params", "param_names"}:
        group[key][:] = compress(list(group[key]), kept)


def _put_in_order(group: Group, new: Parameters, old: Parameters, source_of: Callable[[str], str]) -> None:
    """Move the group's new parameters from its end to their places."""
    names = {parameter: name for name, parameter in new.items()}
    members = [names.get(parameter, parameter) for parameter in group["params"]]
    added = [name for name in members if isinstance(name, str) and name not in old]
    ordered = with_new(members[: -len(added)], added, list(new), source_of)
    if "param_names" in group:
        others = iter(
            [n for n, p in zip(group["param_names"], group["params"], strict=True) if p not in names]
        )
        group["param_names"][:] = [name if isinstance(name, str) else next(others) for name in ordered]
    group["params"][:] = [new[name] if isinstance(name, str) else name for name in ordered]


def _adopt(
    homes: list[tuple[Any, Group, nn.Parameter, str]],
    name: str,
    parameter: nn.Parameter,
    model: nn.Module | None,
) -> list[Group]:
    """Add a new parameter to each group that has the nearest old one of its kind, and return those groups."""
    parts = name.split(".")
    layer = None if model is None else model.get_submodule(".".join(parts[:-1]))

    def likeness(home: tuple[Any, Group, nn.Parameter, str]) -> tuple[bool, bool, int, bool, bool]:
        other, others = home[2], home[3].split(".")
        shared = sum(takewhile(bool, map(str.__eq__, parts, others)))
        return (
            re.sub(r"\d+", "", home[3]) == re.sub(r"\d+", "", name),
            (other.ndim > 1) == (parameter.ndim > 1),
            shared,
            other.ndim == parameter.ndim,
            others[-1] == parts[-1],
        )

    takers = {id(o): o for o, *_ in homes}
    # A wrapper shares its groups with the optimizer inside it, which decides.
    barred = {
        id(g) for o in takers.values() if not optimizers.accepts(o, parameter, layer) for g in o.param_groups
    }
    if not (willing := [home for home in homes if id(home[1]) not in barred]):
        return []
    nearest = max(willing, key=likeness)[2]
    # Several groups may share one list, as a wrapper's do with those of the optimizer inside it.
    groups = {id(group["params"]): group for _, group, other, _ in willing if other is nearest}.values()
    for group in groups:
        group["params"].append(parameter)
        group.get("param_names", []).append(name)
    return list(groups)


def keep_only(given: Any, parameters: Parameters, trained: Parameters, model: nn.Module) -> None:
    """Drop the model's other parameters and their state, and take up `trained` ones that are missing."""
    check_optimizer(given, parameters, Resizing())
    everyone = _with_inner(given)
    present = {parameter for optimizer in everyone for parameter in _parameters(optimizer)}
    known = {name: parameter for name, parameter in parameters.items() if parameter in present}
    # One that is missing and takes gradients was left out on purpose.
    frozen = {name: p for name, p in trained.items() if name not in known and not p.requires_grad}
    wanted = {name: parameter for name, parameter in parameters.items() if name in known or name in frozen}
    carry_optimizer(given, known, wanted, Resizing(), model)
    tables, dropped = list(_tables(given)), set(parameters.values()) - set(trained.values())
    for group in (group for optimizer in everyone for group in optimizer.param_groups):
        _drop(group, dropped)
    for table in tables:
        table.states = {
            parameter: state for parameter, state in table.states.items() if parameter not in dropped
        }
        table.write()


def places_in(given: Any, parameters: Parameters) -> dict[str, tuple[int, ...]]:
    """For each parameter, the numbers of its optimizer and its group, or nothing if it is in none."""
    check_optimizer(given, parameters, Resizing())
    groups = [((n, k), g) for n, each in enumerate(_listed(given)) for k, g in enumerate(each.param_groups)]
    places = {parameter: place for place, group in groups for parameter in group["params"]}
    return {name: places.get(parameter, ()) for name, parameter in parameters.items()}


def return_to(given: Any, parameters: Parameters, places: Mapping[str, tuple[int, ...]]) -> None:
    """Move parameters to the groups that `places_in` once found them in, if those are still there."""
    groups = {(n, k): g for n, each in enumerate(_listed(given)) for k, g in enumerate(each.param_groups)}
    now, tables = places_in(given, parameters), list(_tables(given))
    moves = {name: groups[place] for name, place in places.items() if place in groups and place != now[name]}
    for group in groups.values():
        _drop(group, {parameters[name] for name in moves})
    order = {parameter: number for number, parameter in enumerate(parameters.values())}
    for name, group in moves.items():
        # A state_dict goes by position, so it takes its place in the model's order.
        later = (n for n, p in enumerate(group["params"]) if order.get(p, -1) > order[parameters[name]])
        group["params"].insert(index := next(later, len(group["params"])), parameters[name])
        group.get("param_names", []).insert(index, name)
    for table in tables:
        table.write()


def groups_of(given: Any) -> list[Group]:
    """List the parameter groups of an optimizer, of a list of them, or of None."""
    return [group for each in (() if given is None else _with_inner(given)) for group in each.param_groups]


def admit(given: Any, sources: Mapping[nn.Parameter, nn.Parameter | None]) -> None:
    """For parameters that are about to get their first gradient, each with the one that it is a copy of."""
    for optimizer in () if given is None else _with_inner(given):
        for group in optimizer.param_groups if hasattr(optimizer, "state") else ():
            for parameter in (p for p in group["params"] if p in sources):
                theirs, own = (optimizer.state.get(p, {}) for p in (sources[parameter], parameter))
                if state := inherited(theirs) or own or optimizers.first_state(optimizer, group, parameter):
                    optimizer.state[parameter] = state
