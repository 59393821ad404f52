"""Take a model of the original size through stored plans, and give it the stored weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from growkit.apply.modules import recompute_weights
from growkit.apply.tensors import carry_tensor, grow_tensor
from growkit.errors import CheckpointError, first_line, some
from growkit.plan.change import Change
from growkit.settings.stored import check_edits, misfits
from growkit.sources.edits import Edits
from growkit.sources.weights import spellings
from growkit.steps import Plan
from growkit.store.metadata import Tensors
from growkit.torch_private import load_current_state
from growkit.trace import attributes
from growkit.trace.tensors import count_parameters, first_names, named_tensors

# Buffers that are not stored, such as tables of positions, can outweigh a tiny model's weights.
_UNSTORED_ALLOWANCE = 10**8


def replay(
    model: nn.Module,
    plans: Sequence[Plan],
    stored: int,
    edits: Edits | None = None,
    is_tolerant: bool = False,
) -> list[str]:
    """Resize the model in place. `stored` counts the file's numbers, which no honest plan can exceed.

    What doesn't fit is passed over, and returned, if the `edits` account for it or with `is_tolerant`.
    """
    passed_over: list[str] = []
    for plan in plans:
        with refusing_misfits("growth"):
            if edits and (is_tolerant or edits.encode()):
                unfit = [name for name in _misfits(model, plan.change) if is_tolerant or edits.excuses(name)]
                plan = plan.without(
                    {*unfit, *(path for path in plan.change.hooked if path in edits.outdated)}
                )
                passed_over += unfit
            check_edits(model, (change := plan.change).attributes)
            _check_total(_copied_size(model, change), stored)
            plan.install(model, _resized(model, change, stored))
            if change.layers:
                _check_total(count_parameters(model), stored)
    return passed_over


@contextmanager
def refusing_misfits(what: str) -> Iterator[None]:
    try:
        yield
    except (
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
        RuntimeError,
        ArithmeticError,
        AssertionError,
    ) as error:
        raise CheckpointError(f"the stored {what} does not fit the model ({first_line(error)})") from error


def _misfits(model: nn.Module, change: Change) -> Iterator[str]:
    tensors = named_tensors(model)
    yield from misfits(model, change.attributes)
    for name, growth in change.tensors.items():
        if name not in tensors or any(
            tensors[name].shape[a.axis : a.axis + 1] != (a.old_size,) for a in growth.axes
        ):
            yield name


def _copied_size(model: nn.Module, change: Change) -> int:
    """Count the numbers that a change copies, so that a file can't ask for absurdly many."""
    modules = dict(attributes.walk(model))
    sources = (modules[path] for path in change.added.values() if path in modules)
    derived = sum(math.prod(each.shape) for each in change.derived.values())
    return derived + sum(parameter.numel() for source in sources for parameter in source.parameters())


def _check_total(needed: int, stored: int) -> None:
    # With room to spare, so that a model of a somewhat wrong shape gets the message that names the tensor.
    if needed > 2 * stored + 10**6:
        raise CheckpointError(f"the stored growth leads to {needed:,} numbers, more than the file has")


def _resized(model: nn.Module, change: Change, stored: int) -> Tensors:
    tensors, persistent = named_tensors(model), model.state_dict().keys()
    for name, growth in change.tensors.items():
        if name not in tensors:
            raise CheckpointError(
                f"the file was grown from a model that has {name}, and this one has not; "
                "pass the model at its original size"
            )
        shape = list(tensors[name].shape)
        if len({axis.axis for axis in growth.axes}) < len(growth.axes) or any(
            shape[axis.axis : axis.axis + 1] != [axis.old_size] for axis in growth.axes
        ):
            raise CheckpointError(
                f"{name} has shape {shape}, which is not what the file was grown from; "
                "build the model as it was before any growth"
            )
    sizes = {name: math.prod(g.new_shape(tuple(tensors[name].shape))) for name, g in change.tensors.items()}
    _check_total(sum(size for name, size in sizes.items() if name in persistent), stored)
    _check_total(sum(sizes.values()) - _UNSTORED_ALLOWANCE, stored)
    return {
        name: carry_tensor(tensors[name], growth)
        if name in persistent
        else grow_tensor(name, tensors, growth, change).to(tensors[name].dtype)
        for name, growth in change.tensors.items()
    }


def best_spelling(model: nn.Module, tensors: Tensors) -> Tensors:
    own = model.state_dict().keys()
    return max(spellings(tensors), key=lambda spelling: len(spelling.keys() & own))


def fitted(model: nn.Module, tensors: Tensors) -> Tensors:
    """The file's tensors under every name of the model's state_dict. Refuses anything but a full match."""
    own, first = model.state_dict(), first_names(model)
    tensors = best_spelling(model, tensors)
    shared: Tensors = {}
    for key in own.keys() & tensors.keys():
        twin = shared.setdefault(first.get(key, key), tensors[key])
        if twin is not tensors[key] and not torch.equal(twin, tensors[key]):
            raise CheckpointError(
                f"the model ties {key} to another tensor, and the file has two values for them"
            )
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
    found = counters | {key: shared[first.get(key, key)] for key in own if first.get(key, key) in shared}
    problems = {
        "missing from the file": [key for key in own if key not in found],
        "not in the model": [key for key in tensors if key not in own],
        "of another shape": [
            f"{key} ({list(tensor.shape)} in the file, {list(own[key].shape)} in the model)"
            for key, tensor in found.items()
            if tensor.shape != own[key].shape
        ],
        "of another type": [
            key for key, t in found.items() if t.is_floating_point() < own[key].is_floating_point()
        ],
    }
    if listed := [f"{what}: {some(keys, 3)}" for what, keys in problems.items() if keys]:
        raise CheckpointError(f"the weights don't fit {type(model).__name__}; {'; '.join(listed)}")
    return found


def assign(model: nn.Module, state: Tensors, buffer_dtypes: Mapping[str, str]) -> None:
    """Load a `fitted` state. Parameters stay the same objects on the same device, in the file's dtypes."""
    dtypes = {name: getattr(torch, str(dtype), None) for name, dtype in buffer_dtypes.items()}
    for name, tensor in named_tensors(model).items():
        dtype = state[name].dtype if name in state else dtypes.get(name)
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    load_current_state(model, state)
    recompute_weights(model)
