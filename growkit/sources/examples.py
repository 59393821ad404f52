"""Example inputs for a model that came from a file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, RequestError
from growkit.integrations import diffusers, timm, torchvision
from growkit.integrations.transformers import has_config
from growkit.integrations.transformers_inputs import inputs_for
from growkit.pipeline.examples import make_examples
from growkit.pipeline.history import History, InputSpec, history_of, make_inputs
from growkit.torch_private import Convolution
from growkit.trace.attributes import walk
from growkit.trace.example import Example
from growkit.trace.restore import restoring
from growkit.trace.towers import examples_with, find_towers
from growkit.verify.precision import promote
from growkit.verify.reference import widen_example

_TOKENS = 7


def example_for(model: nn.Module, shapes: Sequence[Sequence[int]] = ()) -> Example:
    """Inputs of the given shapes, or else those that the model was grown with, or else a guess."""
    history = history_of(model) or History()
    if shapes:
        candidates = list(_of_shapes(model, shapes))
    elif has_config(model):
        made = (e for t in find_towers(walk(model)) if not t.path for e in examples_with(model, t.medium))
        candidates = list(map(Example.of, inputs_for(model)))
        if len(candidates) != 1 and (known := _first_running(model, chain(candidates, made))):
            return known
    elif diffusers.is_model(model) and (known := _first_running(model, diffusers.inputs_for(model))):
        return known
    elif history.inputs:
        candidates = [make_inputs(history.inputs)]
        for plan in history.plans:
            candidates = [widen_example(candidates[0], plan.change)]
    else:
        candidates = make_examples(history.examples, model)[:1] or list(_guesses(model))
    chosen = _placed(model, candidates[0]) if len(candidates) == 1 else _first_running(model, candidates)
    if chosen is None and not shapes:
        raise RequestError("can't tell what input this model takes; give --input-shape, such as 1,3,224,224")
    return chosen or _placed(model, candidates[0])


def _placed(model: nn.Module, inputs: Any) -> Example:
    weight = next(model.parameters(), torch.empty(0))
    return Example.of(inputs).to(weight.dtype).map(lambda tensor: tensor.to(weight.device))


def _first_running(model: nn.Module, candidates: Iterable[Any]) -> Example | None:
    placed = (_placed(model, inputs) for inputs in candidates)
    return next((example for example in placed if _runs(model, example)), None)


def _runs(model: nn.Module, example: Example) -> bool:
    with restoring(model), Attempt("a guess at the model's input") as attempt:
        promote(model, example).run(model)
    return not attempt.error


def _of_shapes(model: nn.Module, shapes: Sequence[Sequence[int]]) -> Iterator[Example]:
    takes_ids = any(isinstance(module, nn.Embedding) for module in model.modules())
    if has_config(model):
        example = Example((), next(inputs_for(model), {}))
        specs = [
            InputSpec(name, list(shape), tensor.is_floating_point())
            for (name, tensor), shape in zip(example.kwargs.items(), shapes, strict=False)
        ]
        if len(specs) == len(shapes):
            yield Example((), example.kwargs | make_inputs(specs).kwargs)
            return
    for is_float in (True, False) if takes_ids else (True,):
        yield make_inputs([InputSpec(None, list(shape), is_float) for shape in shapes])


def _guesses(model: Any) -> Iterator[Example]:
    first: Any = next(
        (m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))), None
    )
    convolution = next((m for m in model.modules() if isinstance(m, Convolution)), None)
    shapes: list[list[int]] = []
    if known := timm.input_shape(model) or torchvision.input_shape(model, convolution):
        shapes = [known]
    elif isinstance(first, nn.Embedding):
        yield make_inputs([InputSpec(None, [2, _TOKENS], is_float=False)])
    elif isinstance(first, nn.RNNBase):
        shapes = [[2, _TOKENS, first.input_size]]
    elif isinstance(first, nn.Linear):
        shapes = [[2, first.in_features], [2, _TOKENS, first.in_features]]
    elif convolution:
        shapes = [
            [2, convolution.in_channels, *[side] * len(convolution.kernel_size)] for side in (32, 28, 64)
        ]
        shapes += [[1, convolution.in_channels, 224, 224]] * (len(convolution.kernel_size) == 2)
    yield from (make_inputs([InputSpec(None, shape, is_float=True)]) for shape in shapes)
