"""`carry`: other tensors through the same growth."""

from collections.abc import Mapping

import torch
from torch import nn

from growkit.errors import RequestError
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import history_of
from growkit.plan.resizing import TensorGrowth
from growkit.trace.tensors import first_names, named_tensors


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
        name, weights = names[key], current[names[key]].detach()
        growth = step.tensors.get(name, TensorGrowth())
        sizes = {axis.axis: axis.old_size for axis in growth.axes}
        expected = [sizes.get(axis, size) for axis, size in enumerate(weights.shape)]
        if list(tensor.shape) != expected:
            raise RequestError(f"{key} has shape {list(tensor.shape)}; before the growth it was {expected}")
        if isinstance(fill, str):
            is_old = step.carry(name, torch.ones_like(tensor, dtype=torch.bool))
            carried[key] = torch.where(is_old, step.carry(name, growth.rescaled(tensor)), weights.to(tensor))
        else:
            carried[key] = step.carry(name, tensor, fill)
    for name, parameter in step.added_parameters(core).items() if tensors else ():
        value = parameter.detach().to(next(iter(tensors.values())), copy=True)
        carried.setdefault(name, value if isinstance(fill, str) else value.fill_(fill))
    return carried
