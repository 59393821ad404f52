"""Load a file whose architecture was inferred into the model that it really is.

The grown weights suit every model that fitted, but each keeps its sizes under other attribute names. So the
steps are planned again for this model, and have to move the stored tensors just as before.
"""

from torch import nn

from growkit.couple.coupler import whole_module_types
from growkit.errors import CheckpointError, first_line
from growkit.growth import first_plan
from growkit.history import History, make_inputs
from growkit.plan.request import Request
from growkit.plan.steps import Step, Widen
from growkit.store.examples import example_for
from growkit.store.replay import replay
from growkit.trace.borrow import borrowed
from growkit.trace.recorder import trace_model
from growkit.verify import promote, widen_example


def replanned(model: nn.Module, history: History, stored: int) -> tuple[Step, ...]:
    """Resize the model in place, and return the steps that did it."""
    example = make_inputs(history.inputs) if history.inputs else example_for(model)
    weight, steps = next(model.parameters()), []
    for step in history.steps:
        example = example.to(weight.dtype).map(lambda tensor: tensor.to(weight.device))
        if isinstance(step, Widen):
            try:
                request = Request(**step.request)
            except TypeError as error:
                raise CheckpointError(f"the stored request is damaged ({first_line(error)})") from error
            with borrowed(model):
                trace = trace_model(model, promote(model, example), whole_module_types())
                _, planned = first_plan(model, trace, request, [])
            if any(planned.tensors.get(key) != step.tensors.get(key) for key in model.state_dict()):
                raise CheckpointError(
                    f"the file was grown as {history.architecture}, and {type(model).__name__} would have "
                    "grown differently; grow the original file again with --model"
                )
            step = planned
        replay(model, [step], stored)
        example = widen_example(example, step)
        steps.append(step)
    return tuple(steps)
