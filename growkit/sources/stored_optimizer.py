"""An optimizer's `state_dict`, dressed as an optimizer so that growth can carry it."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, some
from growkit.plan.change import Change, renamed_by
from growkit.sources.optimizer_matching import Candidates, names_in

_ADVICE = "grow in Python with optimizer="


class StoredOptimizer:
    """A parameter that is not the model's has an empty stand-in, which keeps its place and its state."""

    def __init__(self, stored: dict[str, Any], model: nn.Module, candidates: Candidates) -> None:
        parameters, taken = dict(model.named_parameters()), set[str]()
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Any, Any] = {}
        self._doubts = [names for group in candidates for names in group if len(names) > 1]
        # The stored name of each of the model's parameters by its own, and of each stand-in by its id.
        self._spellings: dict[str | int, str] = {}
        self._members: list[list[str]] = []
        self._is_keyed_by_name = any(
            isinstance(key, str) for group in stored["param_groups"] for key in group["params"]
        )
        for group, places in zip(stored["param_groups"], candidates, strict=True):
            members, own = [], []
            for key, spelling, names in zip(
                group["params"], names_in(group) or group["params"], places, strict=True
            ):
                name = next((name for name in names if name not in taken), None)
                if names and not name:
                    raise CheckpointError(
                        f"the optimizer has more states than one for {some(names, 3)}; {_ADVICE}"
                    )
                members.append(parameters[name] if name else nn.Parameter(torch.empty(0)))
                own += [name] if name else []
                taken.add(name or "")
                self._spellings[name or id(members[-1])] = str(spelling)
                if key in stored["state"]:
                    self.state[members[-1]] = stored["state"][key]
            self._members.append(own)
            self.param_groups.append({**group, "params": members})
        ranks = {name: rank for rank, name in enumerate(parameters)}
        self._is_sorted = all(own == sorted(own) for own in self._members) and any(
            own != sorted(own, key=ranks.__getitem__) for own in self._members
        )

    def names(self) -> set[str]:
        """The model's parameters that it had when it was stored."""
        return {name for own in self._members for name in own}

    def step(self) -> None:
        raise NotImplementedError("a stored optimizer is only carried")

    def check(self, change: Change) -> None:
        """Refuse a change after which the user's code would not find each state at its own parameter."""
        for names in self._doubts:
            # It doesn't matter which of two parameters a state is for, if they grow alike.
            places = {
                tuple(
                    (axis.axis, *axis.new_positions()) for axis in sorted(growth.axes, key=lambda a: a.axis)
                )
                if (growth := change.tensors.get(name))
                else ()
                for name in names
            }
            if change.layers or change.moved or change.derived or len(places) > 1:
                raise CheckpointError(
                    f"can't tell which of {some(names, 3)} a part of the optimizer's state is for; make the "
                    f"optimizer from named_parameters(), or {_ADVICE}"
                )
        for parent in {source.rpartition(".")[0] for source in change.added.values() if source}:
            prefix = f"{parent}.".lstrip(".")
            blocks = [
                {n.removeprefix(prefix).partition(".")[0] for n in own if n.startswith(prefix)}
                for own in self._members
            ]
            if max(map(len, blocks)) == 1 and len(set().union(*blocks)) > 1:
                raise CheckpointError(
                    f"the optimizer has groups of their own for the blocks of {parent or 'the model'}, and "
                    f"growkit can't tell what settings and schedule a new one would get; {_ADVICE}"
                )

    def state_dict(self, model: nn.Module, changes: Sequence[Change]) -> dict[str, Any]:
        """The state in its stored form, as the same code would write it for the grown model."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        spellings = {
            renamed_by(changes, name): (name, text)
            for name, text in self._spellings.items()
            if isinstance(name, str)
        }
        keys: dict[nn.Parameter, int | str] = {}
        groups = []
        for group in self.param_groups:
            members, spelled = group["params"], []
            if self._is_sorted:
                own = iter(sorted((p for p in members if p in names), key=names.__getitem__))
                members = [next(own) if parameter in names else parameter for parameter in members]
            example = next((spellings[names[p]] for p in members if names.get(p) in spellings), ("", ""))
            for parameter in members:
                example = spellings.get(names.get(parameter, ""), example)
                spelled.append(
                    _spelled_like(names[parameter], *example)
                    if parameter in names
                    else self._spellings[id(parameter)]
                )
                keys[parameter] = spelled[-1] if self._is_keyed_by_name else len(keys)
            groups.append({**group, "params": [keys[parameter] for parameter in members]})
            if "param_names" in group:
                groups[-1]["param_names"] = spelled
        state = {key: self.state[parameter] for parameter, key in keys.items() if self.state.get(parameter)}
        return {"state": state, "param_groups": groups}


def _spelled_like(name: str, other: str, spelling: str) -> str:
    """The name with the prefix that `other` gained in its `spelling`, or without the one that it lost."""
    shared = sum(takewhile(bool, map(str.__eq__, other[::-1], spelling[::-1])))
    return spelling[: len(spelling) - shared] + name.removeprefix(other[: len(other) - shared])
