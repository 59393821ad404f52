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
from growkit.plan.request import Request
from growkit.reporting.channels import ChannelGraph, Group
from growkit.torch_private import parameters_of
from growkit.trace.attributes import walk
from growkit.trace.example import Examples
from growkit.trace.explore import trace_model
from growkit.trace.lazy import LazyTensor
from growkit.trace.restore import restoring
from growkit.trace.tensors import named_tensors, tensors_in
from growkit.verify.precision import promote


def core_of(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise RequestError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    core = unwrap(model)
    check_unsharded(modules := walk(core))
    for name, tensor in tensors_in(modules, parameters_of).items():
        if isinstance(tensor, nn.UninitializedParameter) or tensor.is_meta:
            raise RequestError(f"{name} has no values yet; load the weights or run a lazy model once")
        if (type(tensor) not in (nn.Parameter, LazyTensor) and type(tensor.data) is not torch.Tensor) or not (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            raise RequestError(f"{name} is quantised or sharded; grow the plain floating-point model")
    return core


@without_collector()
def analyze(model: nn.Module, example_inputs: Any) -> ChannelGraph:
    """Trace the model and find which channels grow together, and which can't grow.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of keyword arguments, or a list
    of `Example`. The model is left as it was. `expand` may hold further groups, if they fail its
    verification.
    """
    core, examples = core_of(model), Examples.of(example_inputs)
    # As in `expand`, a model with 16-bit parts is traced in float32.
    is_low = any(tensor.itemsize == 2 for tensor in (*named_tensors(core).values(), *examples[0].tensors()))
    with restoring(core) if is_low else nullcontext():
        trace = trace_model(core, promote(core, examples) if is_low else examples, whole_module_types())
        planner = Planner(core, trace, Request(channels=1))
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
    return ChannelGraph(groups, trace.graph, trace.unused)
