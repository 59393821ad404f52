"""The optimizer's state for a parameter that is put together from pieces of others."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import torch

from growkit.apply.derived import derive
from growkit.apply.optimizer_state import State, StateKind, has_tensors
from growkit.plan.derived import Derived


def unmovable(state: State, shape: Sequence[int], kind: Callable[[str], StateKind | None]) -> str | None:
    """The first key whose value can't be moved about together with the entries of its parameter."""
    for key, value in state.items():
        is_alike = isinstance(value, torch.Tensor) and value.shape == shape and not value.is_sparse
        if has_tensors(value) and not (is_alike and kind(key)):
            return key
    return None


def derived_state(
    derived: Derived, states: Mapping[str, State], kind: Callable[[str], StateKind | None]
) -> State:
    """Put a derived parameter's state together from its sources', if they all have one that allows it."""
    if not all(state and not unmovable(state, derived.sources[n], kind) for n, state in states.items()):
        return {}
    first = next(iter(states.values()))
    return {
        key: derive(
            derived, {name: state[key] for name, state in states.items()}, kind(key) is StateKind.WEIGHTS
        )
        if has_tensors(value) or getattr(value, "shape", None) == derived.pieces[0].source_shape
        else deepcopy(value)
        for key, value in first.items()
        if all(key in state for state in states.values())
    }
