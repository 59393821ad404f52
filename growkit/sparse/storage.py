"""Check and load the state of a SparseGrow: extra tensors and notes in a model's checkpoint."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from growkit.apply.optimizer import carry_optimizer
from growkit.errors import CheckpointError, first_line
from growkit.integrations.wrappers import refresh_wrappers
from growkit.plan.resizing import Resizing
from growkit.sparse.state import State, section, unpack

if TYPE_CHECKING:
    from growkit.sparse.sparsegrow import SparseGrow

VERSION = 3
MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError)


def check_version(found: Any, what: str) -> None:
    if found not in range(1, VERSION + 1):
        raise CheckpointError(
            f"this {what} has version {found!r}, and this growkit reads up to {VERSION}; upgrade it"
        )


def _check(sparse: SparseGrow, path: str | os.PathLike[str], extras: State, notes: dict[str, Any]) -> None:
    """Try the state on stand-ins, so that a bad file is refused before the model changes."""
    if "sparse" not in notes:
        raise CheckpointError(f"{path} holds a model but no SparseGrow state; read it with growkit.load")
    try:
        saved, own = notes["sparse"], type(sparse).__name__
        check_version(saved["version"], "SparseGrow state")
        if saved["kind"] != own:
            raise CheckpointError(
                f"{path} was saved by a {saved['kind']}, and this is a {own}; "
                "load it with the class that saved it"
            )
        _, _, _ = map(int, saved["counts"])
        if missing := sparse.states.keys() - saved["shapes"].keys():
            raise CheckpointError(
                f"{path} is for another model: it has no mask for {min(missing)}; "
                "load the model that was saved with it"
            )
        sparse.check_state(extras, notes)
        for name, shape in saved["shapes"].items():
            state = section(extras, f"sparse/{name}", torch.device("cpu"))
            unpack(state["preserved"], shape)
            if name in sparse.states:
                sparse.new_state(name, nn.Parameter(torch.zeros(shape))).load(state)
    except MALFORMED as error:
        raise CheckpointError(f"the SparseGrow state in {path} is damaged ({first_line(error)})") from error


def load(sparse: SparseGrow, path: str | os.PathLike[str]) -> None:
    from growkit.sources.loading import load_into, read_extras

    _check(sparse, path, *read_extras(path))
    before = dict(sparse.core.named_parameters())
    extras, notes = load_into(sparse.core, path)
    for parameter in before.values():
        sparse.optimizer.state.pop(parameter, None)
    carry_optimizer(sparse.optimizer, before, dict(sparse.core.named_parameters()), Resizing())
    refresh_wrappers(sparse.model)
    sparse.load_state(extras, notes)
