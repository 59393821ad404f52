"""Find the sets of the model's weights in a training checkpoint: its own, averages and statistics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError
from growkit.plan.change import Change, origin_by, renamed_by
from growkit.sources.stored_parts import Part
from growkit.store.metadata import Tensors
from growkit.trace.tensors import first_names, named_tensors

# What stands for the dots of a name. Those who keep a set as buffers can't have dots in its keys.
_DOTS = (".", "", "_", "__", "/")
# Two independent tensors are √2 times their norm apart.
_NEAR = 0.75
# A set that is so much smaller than the weights is one of gradients or the like.
_SMALL = 0.25
_SAMPLE = 4096


def distance(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """How far tensors are from weights of their shapes, relative to those.

    It reads only their first entries.
    """
    apart = size = 0.0
    for pair in pairs:
        tensor, weights = (
            each.detach().to_dense().flatten()[:_SAMPLE].to("cpu", torch.complex128) for each in pair
        )
        apart, size = apart + float((tensor - weights).norm()), size + float(weights.norm())
    return apart / size if size else torch.inf


def is_near(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether these are a version of those weights. Vectors are no evidence: all norms start alike."""
    return distance(pair for pair in pairs if pair[1].ndim > 1) < _NEAR


@dataclass(eq=False)
class WeightSet:
    """Tensors that correspond to the model's: entries of a dictionary, or a whole list or tuple."""

    part: Part
    # The key or index of each, by the model's name for it.
    keys: dict[str, Any]
    is_complete: bool
    # A key is `prefix` and then the name, without `scope` and with `dot` for its dots.
    prefix: str = ""
    scope: str = ""
    dot: str = "."

    @property
    def place(self) -> str:
        return self.part.place_of(self.prefix).rstrip("/")

    @property
    def tensors(self) -> Tensors:
        return {name: self.part.value[key] for name, key in self.keys.items()}

    def fill(self, weights: Tensors) -> float | str:
        """What new entries are: the model's own for a version of its weights, and zero for a statistic."""
        pairs = [
            (tensor, weights[name])
            for name, tensor in self.tensors.items()
            if weights[name].is_floating_point()
        ]
        pairs = [pair for pair in pairs if pair[0].ndim > 1] or pairs
        if distance(pairs) < _NEAR:
            return "weights"
        values = [tensor.detach().to_dense() for tensor, _ in pairs]
        if any(value.any() for value in values) and all(((v == 0) | (v == 1)).all() for v in values):
            raise CheckpointError(
                f"{self.place} holds masks, and growkit can't tell whether new weights belong inside them; "
                "take it out of the checkpoint, or grow in Python and pass it through growkit.carry"
            )
        sizes = [sum(float(pair[side].detach().double().norm()) for pair in pairs) for side in (0, 1)]
        is_square = all(value.ndim > 1 and value.min() >= 0 for value in values)
        return 0 if is_square or sizes[0] < _SMALL * sizes[1] else "weights"

    def put_back(self, grown: Mapping[str, Any], model: nn.Module, changes: Sequence[Change]) -> None:
        """Replace the set by `grown`. A set of some weights gains the new ones that came from those."""
        scope = renamed_by(changes, self.scope[:-1]) + self.scope[-1:]
        layers = {name.rpartition(".")[0] for name in self.keys}

        def belongs(name: str) -> bool:
            pieces = (n for change in changes if name in change.derived for n in change.derived[name].sources)
            name = origin_by(changes, next(pieces, name))
            # A layer that lateral or in-depth growth adds is a child of an old one.
            return self.is_complete or name in self.keys or _is_inside(name, layers, changes)

        order = dict.fromkeys([*model.state_dict(), *grown])
        kept = {
            name: grown[name] for name in order if name in grown and name.startswith(scope) and belongs(name)
        }
        holder = self.part.value
        if isinstance(holder, dict):
            for key in self.keys.values():
                del holder[key]
            holder.update(
                {self.prefix + name.removeprefix(scope).replace(".", self.dot): t for name, t in kept.items()}
            )
        elif isinstance(holder, list):
            holder[:] = kept.values()
        else:
            self.part.parent[self.part.key] = tuple(kept.values())


def _is_inside(name: str, layers: set[str], changes: Sequence[Change]) -> bool:
    hooked = {layer for change in changes for layer in change.hooked}
    return any(name.startswith(f"{layer}.") for layer in hooked & layers)


class SetFinder:
    """Recognises sets by their keys and shapes, and where those could be another model's, by their values."""

    def __init__(self, model: nn.Module) -> None:
        self.first, tensors = first_names(model), named_tensors(model)
        self.weights = {name: tensors[first] for name, first in self.first.items()}
        self.parameters = [name for name, _ in model.named_parameters()]
        self.stored = [name for name in model.state_dict() if name in self.weights]
        # By the end of a key: each scope, dot and name that it may stand for.
        self.spellings: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
        for name in self.weights:
            for dot in _DOTS:
                self.spellings[name.replace(".", dot)].append(("", dot, name))
            for end in (index + 1 for index, letter in enumerate(name) if letter == "."):
                self.spellings[name[end:]].append((name[:end], ".", name))

    def sets_in(self, part: Part) -> Iterator[WeightSet]:
        if isinstance(part.value, dict):
            yield from self._by_keys(part)
            return
        can_be_replaced = isinstance(part.value, list) or isinstance(part.parent, dict | list)
        if (
            can_be_replaced
            and all(map(torch.is_tensor, part.value))
            and (names := self._by_position(part.value))
        ):
            yield WeightSet(part, {name: index for index, name in enumerate(names)}, self._is_complete(names))

    def _is_complete(self, names: Iterable[str]) -> bool:
        return {self.first[name] for name in names}.issuperset(self.parameters)

    def _by_keys(self, part: Part) -> Iterator[WeightSet]:
        left = {key: t for key, t in part.value.items() if isinstance(key, str) and torch.is_tensor(t)}
        readings: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
        for key, tensor in left.items():
            for start in (start for start in range(len(key)) if not key[start - 1 : start].isalnum()):
                for scope, dot, name in self.spellings.get(key[start:], ()):
                    if self.weights[name].shape == tensor.shape:
                        readings[key[:start], scope, dot][name] = key
        found = []
        # The reading that explains the most keys goes first, and of equals the plainest.
        for (prefix, scope, dot), keys in sorted(readings.items(), key=lambda r: (-len(r[1]), len(r[0][1]))):
            if not all(key in left for key in keys.values()):
                continue
            is_complete = self._is_complete(keys)
            rest = [key for key in left.keys() - keys.values() if key.startswith(prefix) and left[key].ndim]
            is_plain = not scope and not rest and len(keys) > 1
            if (
                is_complete
                or is_plain
                or (not rest and is_near((left[k], self.weights[n]) for n, k in keys.items()))
            ):
                found.append(WeightSet(part, keys, is_complete, prefix, scope, dot))
                left = {key: tensor for key, tensor in left.items() if key not in set(keys.values())}
        yield from found

    def _by_position(self, tensors: Sequence[torch.Tensor]) -> list[str] | None:
        """The names of a list of all the weights, or of some of them in the model's order."""
        for names in (self.parameters, self.stored):
            if [self.weights[name].shape for name in names] == [tensor.shape for tensor in tensors]:
                return names
        # Matrices are told by their values. A vector is the nearest of those between its neighbours.
        fitting = [
            [i for i, name in enumerate(self.parameters) if self.weights[name].shape == t.shape]
            for t in tensors
        ]
        places: dict[int, int] = {}
        for index in sorted(range(len(tensors)), key=lambda index: tensors[index].ndim < 2):
            low = max((place for other, place in places.items() if other < index), default=-1)
            high = min(
                (place for other, place in places.items() if other > index), default=len(self.parameters)
            )
            apart = {
                place: float((tensors[index] - self.weights[self.parameters[place]].detach()).norm())
                for place in fitting[index]
                if low < place < high and tensors[index].is_floating_point()
            }
            if not apart:
                return None
            places[index] = min(apart, key=apart.__getitem__)
        names = [self.parameters[places[index]] for index in range(len(tensors))]
        return (
            names
            if is_near((t, self.weights[name]) for name, t in zip(names, tensors, strict=True))
            else None
        )
