"""Example inputs for a model that came from a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import nn

from growkit.apply.tensors import old_part
from growkit.errors import Attempt, RequestError
from growkit.integrations import diffusers, timm, torchvision
from growkit.integrations.transformers import has_config
from growkit.integrations.transformers_inputs import inputs_for
from growkit.pipeline.examples import describe_call, describe_tensor, make_example, make_examples
from growkit.pipeline.history import History, history_of
from growkit.plan.resizing import TensorGrowth
from growkit.steps import Plan
from growkit.torch_private import Convolution
from growkit.trace.attributes import walk
from growkit.trace.example import Example
from growkit.trace.restore import restoring
from growkit.trace.towers import examples_with, find_towers
from growkit.verify.precision import promote

_TOKENS = 7


def example_for(model: nn.Module, shapes: Sequence[Sequence[int]] = ()) -> Example:
    """Make inputs of the given shapes, or else like those that the model was grown with, or else a guess."""
    if shapes:
        candidates = list(_of_shapes(model, shapes))
    elif has_config(model):
        made = (e for t in find_towers(walk(model)) if not t.path for e in examples_with(model, t.medium))
        candidates = list(map(Example.of, inputs_for(model)))
        if len(candidates) != 1 and (known := _first_running(model, chain(candidates, made))):
            return known
    elif diffusers.is_model(model) and (known := _first_running(model, diffusers.inputs_for(model))):
        return known
    else:
        stored = (history_of(model) or History()).examples
        candidates = make_examples(stored, model)[:1] or list(_guesses(model))
    chosen = _placed(model, candidates[0]) if len(candidates) == 1 else _first_running(model, candidates)
    if chosen is None and not shapes:
        raise RequestError("can't tell what input this model takes; give --input-shape, such as 1,3,224,224")
    return chosen or _placed(model, candidates[0])


def examples_before(history: History, model: nn.Module, plans: Sequence[Plan]) -> list[Example]:
    """Make the stored examples for the model as it was before these plans, which may have added inputs."""
    examples = make_examples(history.examples, model)
    for plan in reversed(plans):
        examples = [_narrowed(example, plan.change.inputs) for example in examples]
    return examples


def _narrowed(example: Example, growths: Mapping[int, TensorGrowth]) -> Example:
    places = count()

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        growth = growths.get(next(places))
        fits = growth and all(tensor.shape[a.axis :][:1] == (a.new_size,) for a in growth.axes)
        return old_part(tensor, growth) if growth and fits else tensor

    return example.map(narrow)


def _noise(model: nn.Module, shapes: Iterable[Sequence[int]], is_float: bool = True) -> Example:
    return make_example(describe_call([describe_tensor(shape, is_float) for shape in shapes]), model)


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
        usual = next(inputs_for(model), {})
        if len(usual) >= len(shapes):
            pairs = zip(usual.items(), shapes, strict=False)
            given = {name: describe_tensor(shape, t.is_floating_point()) for (name, t), shape in pairs}
            yield Example(usual | make_example(describe_call([], given), model).kwargs)
            return
    for is_float in (True, False) if takes_ids else (True,):
        yield _noise(model, shapes, is_float)


def _guesses(model: Any) -> Iterator[Example]:
    first: Any = next(
        (m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))), None
    )
    convolution = next((m for m in model.modules() if isinstance(m, Convolution)), None)
    shapes: list[list[int]] = []
    if known := timm.input_shape(model) or torchvision.input_shape(model, convolution):
        shapes = [known]
    elif isinstance(first, nn.Embedding):
        yield _noise(model, [[2, _TOKENS]], is_float=False)
    elif isinstance(first, nn.RNNBase):
        shapes = [[2, _TOKENS, first.input_size]]
    elif isinstance(first, nn.Linear):
        shapes = [[2, first.in_features], [2, _TOKENS, first.in_features]]
    elif convolution:
        shapes = [
            [2, convolution.in_channels, *[side] * len(convolution.kernel_size)] for side in (32, 28, 64)
        ]
        shapes += [[1, convolution.in_channels, 224, 224]] * (len(convolution.kernel_size) == 2)
    yield from (_noise(model, [shape]) for shape in shapes)
