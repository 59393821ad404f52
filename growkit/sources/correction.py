"""Load a file whose architecture was inferred into the model that it really is.

The grown weights suit every model that fitted, but each keeps its sizes under other attribute names. So the
plans are made again for this model, and have to move the stored tensors just as before.
"""

from torch import nn

from growkit.errors import CheckpointError
from growkit.pipeline.history import History
from growkit.sources.examples import example_for, examples_before
from growkit.sources.replay import replay
from growkit.steps import Plan
from growkit.verify.reference import widen_example


def replanned(model: nn.Module, history: History, stored: int) -> tuple[Plan, ...]:
    """Resize the model in place, and return the plans that did it."""
    example = next(iter(examples_before(history, model, history.plans)), None) or example_for(model)
    plans = []
    for plan in history.plans:
        planned = plan.replanned(model, example)
        if any(planned.change.tensors.get(key) != plan.change.tensors.get(key) for key in model.state_dict()):
            raise CheckpointError(
                f"the file was grown as {history.architecture}, and {type(model).__name__} would have "
                "grown differently; grow the original file again with --model"
            )
        replay(model, [planned], stored)
        example = widen_example(example, planned.change)
        plans.append(planned)
    return tuple(plans)
