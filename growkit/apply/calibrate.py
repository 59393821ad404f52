"""Make sure that random new rows fire.

A random row can be negative on every input, and then it never passes its ReLU; a large one saturates a
gate. In one forward pass, a row that would hardly fire is flipped or, failing that, turned towards the mean
input, and one that is too large is shrunk. The others stay: rows that fire on everything learn slowly,
being nearly linear. None of this can affect the old channels.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.couple.values import Coupling, Value
from growkit.plan.steps import Fill, Widen
from growkit.trace.borrow import borrowed
from growkit.trace.deferred import Deferred
from growkit.trace.example import Example
from growkit.trace.operations import operation_name
from growkit.trace.recorder import set_training

_PLAIN = ("linear", "conv1d", "conv2d", "conv3d")
_SATURATING = frozenset({"sigmoid", "hardsigmoid", "tanh", "hardtanh", "relu6", "softmax", "clamp", "glu"})
# A row should reach this share of a typical output on a fifth of its inputs.
_MARGIN = 0.5


class _Site(NamedTuple):
    axis: int
    weight: torch.Tensor
    weight_axis: int
    rows: list[int]
    saturates: bool


class _Calibrator(TorchFunctionMode):
    def __init__(self, sites: Mapping[tuple[str, int], _Site]) -> None:
        super().__init__()
        self.sites = sites
        self.calls: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = operation_name(func)
        self.calls[name] += 1
        if site := self.sites.get((name, self.calls[name])):
            axis, weight, weight_axis, rows, saturates = site
            if result.numel() and result.ndim > axis and result.shape[axis] == weight.shape[weight_axis]:
                outputs, vectors = result.movedim(axis, 0)[rows], weight.movedim(weight_axis, 0)[rows]
                high, low = _high(outputs), _high(-outputs)
                _scale(
                    outputs, vectors, torch.where((high < _MARGIN * _rms(outputs)) & (low > high), -1.0, 1.0)
                )
                is_plain = name in _PLAIN and len(args) > 1 and _is_same(args[1], weight)
                if is_plain and args[0].shape[axis] == weight.shape[1] and weight_axis == 0:
                    _add_margin(func, args, kwargs or {}, axis, outputs, vectors)
                result.movedim(axis, 0)[rows] = 0
                old_rms = _rms(result) * (result.shape[axis] / (result.shape[axis] - len(rows))) ** 0.5
                largest = _unequal(outputs) * (1 if saturates else old_rms.clamp(min=1))
                _scale(outputs, vectors, (largest / _flat(outputs).square().mean(1).sqrt()).clamp(max=1))
                result.movedim(axis, 0)[rows] = outputs
                if isinstance(weight, Deferred):
                    weight.overwrite(weight_axis, rows, vectors)
                else:
                    weight.movedim(weight_axis, 0)[rows] = vectors
        return result


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.norm() / tensor.numel() ** 0.5


def _unequal(outputs: torch.Tensor) -> torch.Tensor:
    """A factor for each row's target: with a single input, rows brought to one size would be equal."""
    return torch.linspace(1, 0.8, len(outputs)).to(outputs)


def _high(outputs: torch.Tensor) -> torch.Tensor:
    """The value that each row exceeds on a fifth of its inputs."""
    flat = _flat(outputs)
    sample = flat[:, :: flat.shape[1] // 1000 | 1]
    return sample.kthvalue(math.ceil(0.8 * sample.shape[1]), 1).values


def _saturates(value: Value, depth: int = 4) -> bool:
    """Whether a gate follows before the next layer with weights."""
    if value.node and value.node.meta.get("operation") in _SATURATING:
        return True
    following = (user for user in value.users if user.flow and not user.flow.summed)
    return depth > 0 and any(_saturates(user, depth - 1) for user in following)


def _is_same(used: torch.Tensor, weight: torch.Tensor) -> bool:
    return used is weight or (not isinstance(weight, Deferred) and used.data_ptr() == weight.data_ptr())


def _flat(rows: torch.Tensor) -> torch.Tensor:
    return rows.reshape(len(rows), -1)


def _scale(outputs: torch.Tensor, vectors: torch.Tensor, gain: torch.Tensor) -> None:
    for tensor in (outputs, vectors):
        tensor.movedim(0, -1).mul_(gain.nan_to_num(1.0))


def _add_margin(
    layer: Any, args: Any, kwargs: Any, axis: int, outputs: torch.Tensor, vectors: torch.Tensor
) -> None:
    """After global pooling all inputs look alike, and a small drift can silence a row for all of them."""
    x = args[0]
    mean = _flat(x.movedim(axis, 0)).mean(1)
    direction = mean.view(1, -1, *[1] * (vectors.ndim - 2)).expand_as(vectors[:1])
    direction = direction / direction.norm().clamp(min=1e-30) * _flat(vectors).norm(dim=1).mean()
    options = {key: value for key, value in kwargs.items() if key != "bias"}
    response = layer(x, direction, None, *args[3:], **options).movedim(axis, 0)
    # What a random row of this length typically gives.
    typical = direction.norm() * _rms(x)
    lack = _MARGIN * typical / _unequal(outputs) - _high(outputs)
    share = (lack / response.mean()).nan_to_num(0).clamp(0, 0.5)
    vectors += share.view(-1, *[1] * (vectors.ndim - 1)) * direction
    outputs += share.view(-1, *[1] * (outputs.ndim - 1)) * response


def calibrate(
    grown: nn.Module,
    example: Example,
    train_modules: Sequence[str],
    coupling: Coupling,
    step: Widen,
    tensors: Mapping[str, torch.Tensor],
) -> None:
    """Adjust `tensors`, which `grown` is using, in place."""
    sites, seen = {}, set()
    for port, leaf, axis in coupling.writers:
        growth = (
            next((a for a in step.tensors[leaf.name].axes if a.axis == axis), None)
            if leaf.name in tensors
            else None
        )
        node = port.value.node
        if growth and node and "ordinal" in node.meta and leaf not in seen and not port.value.static:
            seen.add(leaf)
            if rows := growth.new_positions(Fill.RANDOM):
                sites[node.meta["operation"], node.meta["ordinal"]] = _Site(
                    port.axis, tensors[leaf.name], axis, rows, _saturates(port.value)
                )
    if sites:
        calibrator = _Calibrator(sites)
        # The same passes as in the trace, so that calls have the same numbers.
        for modules in [(), train_modules] if train_modules else [()]:
            inputs = example.cloned()
            with borrowed(grown):
                set_training(grown, modules)
                with calibrator:
                    inputs.call(grown)
