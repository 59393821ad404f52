"""`expand`, and its `report`."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.pipeline.analysis import core_of
from growkit.pipeline.growth import Model, commit, prepare
from growkit.pipeline.history import history_of
from growkit.plan.request import Request
from growkit.reporting.report import Report
from growkit.trace.example import Examples

_GRADMAX_BATCHES = 8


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
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    batches: Iterable[Any] | None = None,
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None,
) -> Model:
    """Return a grown copy of the model: the same class, computing the same function.

    Args:
        example_inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments; or a list
            of `Example`, one for each way in which the model is called.
        channels: Channels to add to each hidden group, rounded up to the group's granularity.
        ratio: Instead of `channels`, the new width over the old.
        parameters: Instead of either, the total number of parameters to widen to, at most.
        multiple_of: Round each grown width up to a multiple of this.
        outputs: Output classes or channels to add.
        labels: Instead of `outputs`, the names of classes to add.
        inputs: Input channels or features to add.
        strategy: "widen"; "lateral" for a twin beside each layer; "depth" for a new layer after each.
        init: "preserve", "split", "gradmax" or "zero", which are exact, or "random", which is not.
        only: Glob patterns of layers; only the channels that they write grow.
        skip: Glob patterns of layers that keep their shape.
        native: Grow a transformers model only in ways that its config can state.
        strict: Raise if a group fails verification, instead of holding it with a warning.
        inplace: Change the model itself. Grown parameters are new objects either way.
        optimizer: Is switched to the grown model's parameters, with its state. It may be a list of several.
        batches: For gradmax; the first eight are used.
        loss: For gradmax: `loss(model, batch)`. By default a batch is (inputs, labels), with cross-entropy.

    Raises:
        GrowkitError: The growth is refused, and nothing has changed.
    """
    request = Request(
        *(channels, ratio, multiple_of, outputs, inputs, init, strategy, seed, only, skip, native),
        parameters=parameters,
        labels=labels,
        example=Examples.of(example_inputs),
        strict=strict,
        inplace=inplace,
        lazy=inplace,
        optimizer=optimizer,
        batches=None if batches is None else list(itertools.islice(batches, _GRADMAX_BATCHES)),
        loss=loss,
    )
    growth = prepare(model, request)
    if failed := [group.name for group in growth.report.groups if group.cause == "verification"]:
        warnings.warn(
            f"growkit held {len(failed)} group(s) that failed verification: {', '.join(failed)}", stacklevel=2
        )
    return commit(model, growth)


def report(model: nn.Module) -> Report:
    """The report of the `expand` call that made this model."""
    history = history_of(core_of(model))
    if history is None or history.report is None:
        raise RequestError("this model did not come from growkit.expand; pass the model that expand returned")
    return Report.from_dict(history.report)
