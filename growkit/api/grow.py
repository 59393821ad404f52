"""`grow`, its short forms `expand` and `deepen`, and its `report`."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from growkit.api.freezing import freezing_of
from growkit.errors import RequestError
from growkit.integrations.wrappers import unwrap
from growkit.pipeline.analysis import core_of
from growkit.pipeline.commit import Model, commit
from growkit.pipeline.growth import prepare
from growkit.pipeline.history import history_of
from growkit.pipeline.sharded import grow_sharded, is_fully_sharded
from growkit.reporting.report import Report
from growkit.steps import Step
from growkit.steps._flags import steps_from
from growkit.steps.deepen import Deepen
from growkit.steps.widen import Widen
from growkit.trace.example import Examples


def grow(
    model: Model,
    example_inputs: Any,
    steps: Step | Sequence[Step],
    *,
    inplace: bool = False,
    optimizer: Any = None,
) -> Model:
    """Return a grown copy of the model, which computes the same function.

    The steps make one growth: all of them happen or none, with one report and one record of new entries.

    Args:
        example_inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments; or a list
            of `Example`, one for each way in which the model is called.
        steps: Such as `[Deepen(blocks=2), Widen(channels=64)]`. Each works on the result of the one before.
        inplace: Change the model itself, which saves memory. Grown parameters are new objects either way.
            A model under `fully_shard` needs this, and the same call on every rank.
        optimizer: Is switched to the grown model's parameters, with its state. It may be a list of several.

    Raises:
        GrowkitError: The growth is refused, and nothing has changed.
    """
    listed: list[Any] = list(steps) if isinstance(steps, list | tuple) else [steps]
    if not listed or not all(isinstance(step, Step) for step in listed):
        raise RequestError(f"steps must be a list such as [growkit.Widen(channels=8)]; got {steps!r:.60}")
    examples, freeze_alike = Examples.of(example_inputs), freezing_of(model, optimizer)
    if not is_fully_sharded(model):
        growth = prepare(model, listed, examples, inplace=inplace, saves_memory=inplace)
        _warn_of_failures(growth.report)
        return freeze_alike(commit(model, growth, optimizer))
    if not inplace:
        raise RequestError(
            "a model that is sharded by FSDP can't be copied; pass inplace=True, on every rank"
        )
    _warn_of_failures(grow_sharded(model, listed, examples, optimizer).report)
    return freeze_alike(model)


def _warn_of_failures(report: Report) -> None:
    if failed := [group.name for group in report.groups if group.cause == "verification"]:
        warnings.warn(
            f"growkit held {len(failed)} group(s) that failed verification: {', '.join(failed)}", stacklevel=3
        )


def expand(
    model: Model,
    example_inputs: Any,
    channels: int | None = None,
    *,
    ratio: float | None = None,
    parameters: int | None = None,
    multiple_of: int = 1,
    outputs: int = 0,
    labels: Sequence[str] = (),
    inputs: int = 0,
    strategy: str = "widen",
    init: str = "preserve",
    seed: int = 0,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    native: bool = True,
    strict: bool = False,
    inplace: bool = False,
    optimizer: Any = None,
    batches: Iterable[Any] | None = None,
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None,
) -> Model:
    """Return a wider copy of the model. This is `grow` with one `Widen`, whose options it takes.

    With `strategy="lateral"` it puts a new layer beside each layer, and with "depth" one after each.
    """
    steps = steps_from(strategy, **_options_of(Widen, locals()))
    return grow(model, example_inputs, steps, inplace=inplace, optimizer=optimizer)


def deepen(
    model: Model,
    example_inputs: Any,
    blocks: int | None = None,
    *,
    where: str | Sequence[str] = "even",
    init: str = "preserve",
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    strict: bool = False,
    inplace: bool = False,
    optimizer: Any = None,
) -> Model:
    """Return a deeper copy of the model. This is `grow` with one `Deepen`, whose options it takes."""
    step = Deepen(**_options_of(Deepen, locals()))
    return grow(model, example_inputs, step, inplace=inplace, optimizer=optimizer)


def _options_of(kind: type[Step], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in kind.model_fields}


def report(model: nn.Module) -> Report:
    """Return the report of the growth that made this model."""
    history = history_of(unwrap(model) if is_fully_sharded(model) else core_of(model))
    if history is None or history.report is None:
        raise RequestError(
            "this model did not come from growkit; pass the model that grow or expand returned"
        )
    return Report.from_dict(history.report)
