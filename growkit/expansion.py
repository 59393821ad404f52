"""`expand`, and what goes with it: the report, and carrying other tensors through the same growth."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
from torch import nn

from growkit.analysis import core_of
from growkit.apply.modules import copy_with, install, refresh_wrappers, settle_deferred
from growkit.apply.optimizer import carry_optimizer, check_optimizer
from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.growth import Growth, prepare
from growkit.history import History, describe_inputs, history_of
from growkit.plan.request import Request
from growkit.plan.steps import Widen
from growkit.store.architectures import suggest_architecture
from growkit.summary import Report
from growkit.trace.borrow import first_names, named_tensors, unwrap
from growkit.trace.example import Example

Model = TypeVar("Model", bound=nn.Module)
_GRADMAX_BATCHES = 8
# Below this size, memory matters less than the time that saving it costs.
_FRUGAL_BYTES = 2**25


def expand(
    model: Model,
    example_inputs: Any,
    channels: int | None = None,
    *,
    ratio: float | None = None,
    multiple_of: int = 1,
    outputs: int = 0,
    inputs: int = 0,
    strategy: str = "widen",
    init: str = "preserve",
    seed: int = 0,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    native: bool = True,
    strict: bool = False,
    inplace: bool = False,
    optimizer: torch.optim.Optimizer | None = None,
    batches: Iterable[Any] | None = None,
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None,
) -> Model:
    """Return a grown copy of the model: the same class, computing the same function.

    Args:
        example_inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        channels: Channels to add to each hidden group, rounded up to the group's step.
        ratio: Instead of `channels`, the new width over the old.
        multiple_of: Round each grown width up to a multiple of this.
        outputs: Output classes or channels to add.
        inputs: Input channels or features to add.
        strategy: "widen"; "lateral" for a twin beside each layer; "depth" for a new layer after each.
        init: "preserve", "split", "gradmax" or "zero", which are exact, or "random", which is not.
        only: Glob patterns of layers; only the channels that they write grow.
        skip: Glob patterns of layers that keep their shape.
        native: Grow a transformers model only in ways that its config can state.
        strict: Raise if a group fails verification, instead of holding it with a warning.
        inplace: Change the model itself. Grown parameters are new objects either way.
        optimizer: Is switched to the grown model's parameters, with its state.
        batches: For gradmax; the first eight are used.
        loss: For gradmax: `loss(model, batch)`. By default a batch is (inputs, labels), with cross-entropy.

    Raises:
        GrowkitError: The growth is refused, and nothing has changed.
    """
    request = Request(channels, ratio, multiple_of, outputs, inputs, init, strategy, seed, only, skip, native)
    if (init == "gradmax") != (batches is not None):
        raise RequestError('init="gradmax" and batches= go together')
    data = (
        None
        if batches is None
        else (list(itertools.islice(batches, _GRADMAX_BATCHES)), loss or _cross_entropy)
    )
    example = Example.of(example_inputs)
    core = core_of(model)
    frugal = inplace and sum(parameter.nbytes for parameter in core.parameters()) > _FRUGAL_BYTES
    growth = prepare(core, example, request, strict=strict, data=data, frugal=frugal)
    if failed := [group.name for group in growth.report.groups if group.cause == "verification"]:
        warnings.warn(
            f"growkit held {len(failed)} group(s) that failed verification: {', '.join(failed)}", stacklevel=2
        )
    return commit(model, example, growth, inplace=inplace, optimizer=optimizer)


def _cross_entropy(model: nn.Module, batch: Any) -> torch.Tensor:
    inputs, labels = batch
    output = Example.of(inputs).call(model)
    return nn.functional.cross_entropy(getattr(output, "logits", output), labels)


def commit(
    model: Model,
    example: Example,
    growth: Growth,
    *,
    inplace: bool,
    optimizer: torch.optim.Optimizer | None = None,
) -> Model:
    """Put a prepared growth into effect. Everything that can be refused is, before anything changes."""
    core = unwrap(model)
    parameters = dict(core.named_parameters()) if optimizer is not None else {}
    if optimizer is not None:
        check_optimizer(optimizer, parameters, growth.step)
    history = history_of(core) or History(suggest_architecture(core))
    grown: Any = model if inplace else copy_with(model, growth.tensors)
    install(unwrap(grown), growth.step, settle_deferred(core, growth.tensors) if inplace else {})
    refresh_wrappers(grown)
    inputs = history.inputs if history.steps else describe_inputs(example)
    replace(history, steps=(*history.steps, growth.step), inputs=inputs, report=asdict(growth.report)).attach(
        unwrap(grown)
    )
    if optimizer is not None:
        carry_optimizer(optimizer, parameters, dict(unwrap(grown).named_parameters()), growth.step)
    return grown


def report(model: nn.Module) -> Report:
    """The report of the `expand` call that made this model."""
    history = history_of(core_of(model))
    if history is None or history.report is None:
        raise RequestError("this model did not come from growkit.expand")
    return Report.from_dict(history.report)


def carry(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], fill: float | str = 0
) -> dict[str, torch.Tensor]:
    """Take tensors shaped like the parameters (an EMA copy, a Fisher diagonal) through the last growth.

    Args:
        model: The grown model.
        tensors: By parameter or buffer name, in the shapes from before the growth.
        fill: A number for the new entries, or "weights" for the grown model's own values, as an EMA needs.

    Layers that lateral or in-depth growth added get an entry too.
    """
    core = core_of(model)
    history = history_of(core)
    if history is None or not history.steps:
        raise RequestError("this model has not been grown")
    if isinstance(fill, str) and fill != "weights":
        raise RequestError(f'fill must be a number or "weights", not {fill!r}')
    step, names, current = history.steps[-1], first_names(core), named_tensors(core)
    carried = {}
    for key, tensor in tensors.items():
        if key not in names:
            raise RequestError(f"the model has no parameter or buffer named {key!r}")
        weights = current[names[key]].detach()
        growth = step.tensors.get(names[key]) if isinstance(step, Widen) else None
        sizes = {axis.axis: axis.old_size for axis in growth.axes} if growth else {}
        expected = [sizes.get(axis, size) for axis, size in enumerate(weights.shape)]
        if list(tensor.shape) != expected:
            raise RequestError(f"{key} has shape {list(tensor.shape)}; before the growth it was {expected}")
        if growth is None:
            carried[key] = tensor
        elif isinstance(fill, str):
            is_old = carry_tensor(torch.ones_like(tensor, dtype=torch.bool), growth)
            carried[key] = torch.where(
                is_old, carry_tensor(growth.rescaled(tensor), growth), weights.to(tensor)
            )
        else:
            carried[key] = carry_tensor(tensor, growth, fill)
    if not isinstance(step, Widen) and tensors:
        like = next(iter(tensors.values()))
        added = tuple(f"{layer}.{step.kind}" for layer in step.layers)
        for name, parameter in core.named_parameters():
            if name not in carried and name.startswith(added):
                value = parameter.detach().to(like, copy=True)
                carried[name] = value if isinstance(fill, str) else value.fill_(fill)
    return carried
