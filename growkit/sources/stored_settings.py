"""Keep true the settings in a training checkpoint from which the user's code builds the model."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.integrations.configs import library_config
from growkit.integrations.training_checkpoints import HPARAMS
from growkit.plan.change import Change
from growkit.settings.solver import outline_of, solve_arguments
from growkit.sources.stored_parts import Part
from growkit.steps import Plan
from growkit.trace import attributes
from growkit.trace.restore import restoring


def restate_configs(parts: Sequence[Part], model: nn.Module, changes: Sequence[Change]) -> None:
    """Make the edits of the model's own config or hparams in each dictionary that has the same old entry."""
    for path, (old, new) in (item for change in changes for item in change.attributes.items()):
        home, _, rest = path.partition(".")
        if rest and not isinstance(getattr(model, home), nn.Module):
            for part in parts:
                _restate(part.value, rest, old, new)


def before_growth(hyperparameters: dict[str, Any] | None, plans: Sequence[Plan]) -> dict[str, Any] | None:
    """A Lightning checkpoint's hyperparameters, as they were before the growths that it has been through."""
    settings = copy.deepcopy(hyperparameters)
    for path, (old, new) in (item for plan in reversed(plans) for item in plan.change.attributes.items()):
        if path.startswith(HPARAMS):
            _restate(settings, path.removeprefix(HPARAMS), new, old)
    return settings


def _restate(settings: Any, path: str, old: Any, new: Any) -> None:
    """Set the entry at `path` of a dictionary to `new`, if it is `old`."""
    key = path.partition(".")[0]
    if isinstance(settings, dict) and key in settings:
        holder = nn.Module()
        vars(holder)[key] = settings[key]
        with suppress(LookupError, ValueError):
            if type(found := attributes.read(holder, path)) is type(old) and found == old:
                attributes.write(holder, path, new)
                settings[key] = vars(holder)[key]


def _arguments(part: Part, model: nn.Module) -> dict[str, Any]:
    names = inspect.signature(type(model).__init__).parameters
    return {key: value for key, value in part.items() if key in names}


def _builds(model: nn.Module, arguments: dict[str, Any]) -> bool:
    """Whether the constructor makes of these the model's shapes and its numbers, such as a norm's eps."""
    with Attempt("building from a checkpoint's settings"), restoring(model), torch.device("meta"):
        return outline_of(type(model)(**arguments)) == outline_of(model)
    return False


def constructor_settings(parts: Sequence[Part], model: nn.Module) -> list[Part]:
    """The dictionaries that hold the arguments of a model which keeps none, such as a script's `args`."""
    given = ((part, _arguments(part, model)) for part in parts if not library_config("", model))
    return [
        part
        for part, arguments in given
        if any(type(v) in (int, list, tuple) for v in arguments.values()) and _builds(model, arguments)
    ]


def restate_arguments(part: Part, model: nn.Module) -> bool:
    """Set the arguments to values that build the grown model, if there are any."""
    given = _arguments(part, model)
    if _builds(model, given):
        return True
    with Attempt("solving for a checkpoint's settings"):
        changed = solve_arguments(model, lambda changes: type(model)(**given | changes), given)
        if _builds(model, given | changed):
            part.value.update(changed)
            return True
    return False
