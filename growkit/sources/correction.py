"""Load a file whose architecture was inferred into the model that it really is.

The grown weights suit every model that fitted, but each keeps its sizes under other attribute names. So the
steps are planned again for this model, and have to move the stored tensors just as before.
"""

from torch import nn

from growkit.errors import CheckpointError
from growkit.pipeline.history import History, make_inputs
from growkit.sources.examples import example_for
from growkit.sources.replay import replay
from growkit.steps import Step
from growkit.verify.reference import widen_example


def replanned(model: nn.Module, history: History, stored: int) -> tuple[Step, ...]:
    """Resize the model in place, and return the steps that did it."""
    example = make_inputs(history.inputs) if history.inputs else example_for(model)
    weight, steps = next(model.parameters()), []
    for step in history.steps:
        example = example.to(weight.dtype).map(lambda tensor: tensor.to(weight.device))
        planned = step.replanned(model, example)
        if any(planned.tensors.get(key) != step.tensors.get(key) for key in model.state_dict()):
            raise CheckpointError(
                f"the file was grown as {history.architecture}, and {type(model).__name__} would have "
                "grown differently; grow the original file again with --model"
            )
        replay(model, [planned], stored)
        example = widen_example(example, planned)
        steps.append(planned)
    return tuple(steps)
