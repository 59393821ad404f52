"""Make sure that random new rows fire.

A random row can be negative on every input, and then it never passes its ReLU; a large one saturates a
gate. In one forward pass, a row that would hardly fire is flipped or, failing that, turned towards the mean
input, and one that is too large is shrunk. The others stay: rows that fire on everything learn slowly,
being nearly linear. None of this can affect the old channels.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from growkit.couple.values import Coupling, Value
from growkit.plan.resizing import Fill, Resizing
from growkit.trace.lazy import LazyTensor
from growkit.trace.operations import operation_name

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


class _Layer(NamedTuple):
    """One call of a linear layer or convolution, and the new rows of its weight."""

    function: Any
    args: Any
    kwargs: Any
    vectors: torch.Tensor


class _Calibrator(TorchFunctionMode):
    def __init__(self, sites: Mapping[tuple[str, int], _Site]) -> None:
        super().__init__()
        self.sites = sites
        self.calls: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        self.calls[name] += 1
        if not (site := self.sites.get((name, self.calls[name]))):
            return func(*args, **kwargs)
        weight = site.weight
        with weight.loaded() if isinstance(weight, LazyTensor) else nullcontext(weight) as values:
            result = func(*args, **kwargs)
            if not result.numel() or result.shape[site.axis :][:1] != (weight.shape[site.weight_axis],):
                return result
            is_plain = name in _PLAIN and len(args) > 1 and _is_same(args[1], weight) and not site.weight_axis
            is_plain = is_plain and args[0].shape[site.axis] == weight.shape[1]
            layer = _Layer(func, args, kwargs, values[site.rows].to(result)) if is_plain else None
            change = _adjust(site, result, layer)
        weight.then(change) if isinstance(weight, LazyTensor) else change(weight)
        return result


def _adjust(site: _Site, result: torch.Tensor, layer: _Layer | None) -> Callable[[torch.Tensor], None]:
    """Change the new channels of `result`, and return the change of the weight that has the same effect."""
    axis, _, weight_axis, rows, saturates = site
    outputs = result.movedim(axis, 0)[rows]
    high, low = _high(outputs), _high(-outputs)
    sign = torch.where((high < _MARGIN * _rms(outputs)) & (low > high), -1.0, 1.0)
    _scale(outputs, sign)
    share, direction = _add_margin(layer, axis, outputs) if layer else (None, None)
    result.movedim(axis, 0)[rows] = 0
    old_rms = _rms(result) * (result.shape[axis] / (result.shape[axis] - len(rows))) ** 0.5
    largest = _unequal(outputs) * (1 if saturates else old_rms.clamp(min=1))
    gain = (largest / _flat(outputs).square().mean(1).sqrt()).clamp(max=1)
    result.movedim(axis, 0)[rows] = _scale(outputs, gain)

    def change(weight: torch.Tensor) -> None:
        vectors = _scale(weight.movedim(weight_axis, 0)[rows].to(gain.dtype), sign)
        if share is not None and direction is not None:
            vectors += share.view(-1, *[1] * (vectors.ndim - 1)) * direction
        weight.movedim(weight_axis, 0)[rows] = _scale(vectors, gain).to(weight.dtype)

    return change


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
    return used is weight or (not isinstance(weight, LazyTensor) and used.data_ptr() == weight.data_ptr())


def _flat(rows: torch.Tensor) -> torch.Tensor:
    return rows.reshape(len(rows), -1)


def _scale(rows: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    rows.movedim(0, -1).mul_(gain.nan_to_num(1.0))
    return rows


def _add_margin(layer: _Layer, axis: int, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """After global pooling all inputs look alike, and a small drift can silence a row for all of them."""
    function, args, kwargs, vectors = layer
    x = args[0]
    mean = _flat(x.movedim(axis, 0)).mean(1)
    direction = mean.view(1, -1, *[1] * (vectors.ndim - 2)).expand_as(vectors[:1])
    direction = direction / direction.norm().clamp(min=1e-30) * _flat(vectors).norm(dim=1).mean()
    options = {key: value for key, value in kwargs.items() if key != "bias"}
    response = function(x, direction, None, *args[3:], **options).movedim(axis, 0)
    # What a random row of this length typically gives.
    typical = direction.norm() * _rms(x)
    lack = _MARGIN * typical / _unequal(outputs) - _high(outputs)
    share = (lack / response.mean()).nan_to_num(0).clamp(0, 0.5)
    outputs += share.view(-1, *[1] * (outputs.ndim - 1)) * response
    return share, direction


def calibrators(
    coupling: Coupling, step: Resizing, tensors: Mapping[str, torch.Tensor]
) -> dict[Any, TorchFunctionMode]:
    """For each traced path, a mode that adjusts `tensors` in place while a model that uses them takes it."""
    sites: dict[int, dict[tuple[str, int], _Site]] = defaultdict(dict)
    seen = set()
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
                sites[node.meta["path"]][node.meta["operation"], node.meta["ordinal"]] = _Site(
                    port.axis, tensors[leaf.name], axis, rows, _saturates(port.value)
                )
    return {path: _Calibrator(own) for path, own in sites.items()}
