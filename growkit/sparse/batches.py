"""Split the batches that people train on into a call of the model and the labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from growkit.errors import RequestError, some
from growkit.trace.example import Example

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
Parameters = Mapping[str, inspect.Parameter]


class Batch(NamedTuple):
    inputs: Example
    # A class number for each input, if the batch has such labels.
    classes: torch.Tensor | None

    def to(self, device: torch.device) -> "Batch":
        classes = None if self.classes is None else self.classes.to(device)
        return Batch(self.inputs.map(lambda tensor: tensor.to(device)), classes)


def read_batch(batch: Any, forward: Callable[..., Any]) -> Batch:
    """Find the arguments for `forward` in a batch, and its class numbers.

    A batch is the inputs alone, a tuple of inputs and then labels, or a dict of keyword arguments with the
    labels among them.
    """
    parameters = inspect.signature(forward).parameters
    if isinstance(batch, Mapping):
        inputs, labels = _from_dict(batch, parameters)
    elif _is_sequence(batch) and batch:
        inputs, labels = _from_tuple(batch, parameters)
    else:
        inputs, labels = batch if isinstance(batch, Example) else Example((batch,)), None
    if not inputs.tensors():
        raise RequestError(f"a batch has no tensor for the model: {batch!r:.60}")
    return Batch(inputs, labels.long() if _is_class_numbers(labels) else None)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def _is_class_numbers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point()


def _positional_range(parameters: Parameters) -> tuple[int, float]:
    """The fewest and the most positional arguments that a function takes."""
    own = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    return max(sum(p.default is p.empty for p in own), 1), float("inf") if takes_any else len(own)


def _from_dict(batch: Mapping[str, Any], parameters: Parameters) -> tuple[Example, Any]:
    key = next((key for key in _LABEL_KEYS if key in batch), "")
    is_required = key in parameters and parameters[key].default is inspect.Parameter.empty
    rest = {name: value for name, value in batch.items() if name != key or is_required}
    if named := {name: value for name, value in rest.items() if name in parameters}:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        others = {name: value for name, value in rest.items() if takes_any and torch.is_tensor(value)}
        return Example(named | others), batch.get(key)
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return Example(rest), batch.get(key)
    tensors = [value for value in rest.values() if torch.is_tensor(value)]
    if len(tensors) == 1 and not {"batch", "data", "features", "sample"} & parameters.keys():
        return Example(tensors[0]), batch.get(key)
    if len(parameters) == 1:
        return Example((batch,)), batch.get(key)
    raise RequestError(
        f"a batch has the keys {some(list(batch), 6)}, and the model takes {some(list(parameters), 6)}; "
        "name them alike, or give (growkit.Example(...), labels)"
    )


def _from_tuple(batch: Sequence[Any], parameters: Parameters) -> tuple[Example, Any]:
    (first, *rest), (fewest, most) = batch, _positional_range(parameters)
    labels = rest[0] if rest else None
    if isinstance(first, Example):
        return first, labels
    if isinstance(first, Mapping) and fewest == 1:
        return _from_dict(first, parameters)[0], labels
    if _is_sequence(first) and (fewest == 1 or len(batch) <= 2):
        # A detector's images come as a list, and so do their targets.
        is_one_argument = _is_sequence(labels) or len(first) > most
        return Example((list(first),) if is_one_argument else tuple(first)), labels
    places = [n for n in range(fewest, len(batch)) if n <= most and _is_class_numbers(batch[n])]
    if len(places) > 1:
        raise RequestError(
            f"items {places[0] + 1} and {places[1] + 1} of a batch could both be its labels; "
            "give it as ((inputs, ...), labels)"
        )
    count = places[0] if places else int(min(max(len(batch) - 1, fewest), most))
    return Example(tuple(batch[:count])), batch[count] if count < len(batch) else None


def rows_of(inputs: Example, rows: Any, count: int) -> Example:
    """Choose some of a batch's `count` inputs. A tensor of another length belongs to all of them."""
    return inputs.map(lambda tensor: tensor[rows] if tensor.shape[:1] == (count,) else tensor)
