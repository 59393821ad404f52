"""Check that a model can be grown, and find its coupled channels."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from growkit.couple.coupler import whole_module_types
from growkit.errors import RequestError
from growkit.integrations.wrappers import check_unsharded, unwrap
from growkit.limits import without_collector
from growkit.plan.planner import Planner
from growkit.plan.widening import Widening
from growkit.reporting.channels import ChannelGraph, Group
from growkit.torch_private import buffers_of, parameters_of
from growkit.trace.attributes import walk
from growkit.trace.example import Examples
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor
from growkit.trace.lazy_stack import LazyStack
from growkit.trace.restore import restoring
from growkit.trace.tensors import tensors_in
from growkit.verify.precision import promote


def core_of(model: Any) -> nn.Module:
    return _checked(model)[0]


def _checked(model: Any) -> tuple[nn.Module, list[torch.Tensor]]:
    """The model inside its wrappers, and its parameters and buffers."""
    if not isinstance(model, nn.Module):
        raise RequestError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    core = unwrap(model)
    check_unsharded(modules := walk(core))
    parameters = [p for _, module in modules for p in parameters_of(module).values() if p is not None]
    are_plain = all(type(p) is nn.Parameter and p.is_floating_point() and not p.is_meta for p in parameters)
    for name, tensor in () if are_plain else tensors_in(modules, parameters_of).items():
        if isinstance(tensor, nn.UninitializedParameter) or tensor.is_meta:
            raise RequestError(f"{name} has no values yet; load the weights or run a lazy model once")
        if (
            type(tensor) not in (nn.Parameter, LazyTensor, LazyStack)
            and type(tensor.data) is not torch.Tensor
        ) or not (tensor.is_floating_point() or tensor.is_complex()):
            raise RequestError(f"{name} is quantised or sharded; grow the plain floating-point model")
    return core, [
        *parameters,
        *(b for _, m in modules for b in buffers_of(m).values() if b is not None),
    ]


@without_collector()
def analyze(model: nn.Module, example_inputs: Any) -> ChannelGraph:
    """Trace the model and find which channels grow together, and which can't grow.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of keyword arguments, or a list
    of `Example`. The model is left as it was. `expand` may hold further groups, if they fail its
    verification.
    """
    (core, tensors), examples = _checked(model), Examples.of(example_inputs)
    # As in `expand`, a model with 16-bit parts is traced in float32.
    is_low = any(tensor.itemsize == 2 for tensor in (*tensors, *examples[0].tensors()))
    with restoring(core) if is_low else nullcontext():
        trace = trace_model(core, promote(core, examples) if is_low else examples, whole_module_types())
        planner = Planner(core, trace, Widening(channels=1))
    planner.settle(may_copy=False)
    groups = [
        Group(
            group.name,
            group.width,
            planner.granularity(group),
            group.dim.hold and group.dim.hold.reason,
            group.dim.hold and group.dim.hold.cause.name.lower(),
            tuple(group.writers),
            tuple((leaf.name, axis) for leaf, axis in group.members),
        )
        for group in planner.groups
    ]
    planner.coupling.release()
    return ChannelGraph(groups, trace.graph, trace.unused)
