"""The two halves of a growth: prove it while the model is unchanged, then put it into effect."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from growkit.apply.copying import copy_with
from growkit.apply.optimizer import carry_optimizer, check_optimizer
from growkit.errors import RequestError, some
from growkit.integrations.labels import class_names, name_classes
from growkit.integrations.transformers import has_config, warn_of_stock_saving
from growkit.integrations.wrappers import copy_wrapped, refresh_wrappers, unwrap
from growkit.pipeline.analysis import core_of
from growkit.pipeline.examples import describe_examples, make_examples
from growkit.pipeline.history import History, describe_inputs, history_of
from growkit.pipeline.new_entries import slabs_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.plan.request import Request
from growkit.steps import Growth, Step, Trial, kind_of
from growkit.trace.lazy import LazyTensor
from growkit.trace.restore import restoring
from growkit.trace.tensors import is_lazy, load_lazy
from growkit.verify.reference import widen_example

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: nn.Module, request: Request) -> Growth:
    """Trace, couple, plan, apply and verify. The model is left as it was."""
    kind, core = kind_of(request), core_of(model)
    request = replace(request, earlier=make_examples((history_of(core) or History()).examples, core))
    if known := [label for label in request.labels if label in class_names(core)]:
        raise RequestError(f"the model has the class {known[0]!r} already; give the new classes only")
    with restoring(core):
        growth = kind.propose(Trial(core, request))
    if request.labels:
        growth.report.notes.append(_new_classes(core, growth.step, request.labels))
    return growth


def _new_classes(model: nn.Module, step: Step, labels: Sequence[str]) -> str:
    if has_config(model) and "config.num_labels" not in step.attributes:
        raise RequestError(
            f"the outputs of {type(model).__name__} are not named classes; use outputs instead"
        )
    counts = [axis.old_size for growth in step.outputs.values() for axis in growth.axes]
    counts += [old for path, (old, _) in step.attributes.items() if path.endswith(("labels", "classes"))]
    if not counts:
        return f"the new classes follow the old ones: {some(list(labels), 8)}"
    return f"new classes: {some([f'{name} is {index}' for index, name in enumerate(labels, counts[0])], 8)}"


def commit(model: Model, growth: Growth) -> Model:
    """Everything that can be refused is, before anything changes.

    A model whose weights are on disk stays so, and is confirmed by whoever writes it.
    """
    core, request, step, tensors = unwrap(model), growth.request, growth.step, growth.tensors
    parameters = dict(core.named_parameters()) if request.optimizer is not None else {}
    if request.optimizer is not None:
        check_optimizer(request.optimizer, parameters, step)
    history = history_of(core) or History(suggest_architecture(core))
    names = class_names(core) if request.outputs else []
    grown: Any = model
    if not request.inplace:
        grown, tensors = copy_wrapped(model, partial(copy_with, tensors=tensors)), {}
    elif not is_lazy(core):
        with restoring(core):
            step.install(core, tensors)
            growth.confirm(core)
        load_lazy(core, tensors)
        tensors = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, LazyTensor)}
    step.install(unwrap(grown), tensors)
    if not request.inplace:
        growth.confirm(unwrap(grown))
    refresh_wrappers(grown)
    if names:
        name_classes(unwrap(grown), names, request.labels)
    inputs = history.inputs if history.steps else describe_inputs(request.examples[0])
    examples = describe_examples((widen_example(e, step) for e in request.examples), history.examples)
    new = slabs_of(step, unwrap(grown), history.new if request.continues else {})
    history = replace(
        history,
        new=new,
        steps=(*history.steps, step),
        inputs=inputs,
        examples=examples,
        report=asdict(growth.report),
    )
    history.attach(unwrap(grown))
    if request.optimizer is not None:
        core = unwrap(grown)
        parameters = {step.renamed(name): parameter for name, parameter in parameters.items()}
        carry_optimizer(
            request.optimizer, parameters, dict(core.named_parameters()), step, core, step.source_of
        )
    # A transformers model that was widened by its config has been built from it already.
    if not (has_config(core) and request.native and not step.added(unwrap(grown))):
        warn_of_stock_saving(unwrap(grown), stacklevel=4)
    return grown
