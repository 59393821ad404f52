"""Find the axes that `inputs=` and `outputs=` mean."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from growkit.couple.holds import MODEL_INPUT, MODEL_OUTPUT, POSITION
from growkit.couple.layout import Dim, dims, factors, hold, hold_of, resolve, segments
from growkit.couple.unify import cut
from growkit.couple.values import Coupling, Mixing
from growkit.errors import NothingToGrowError, RequestError, some
from growkit.integrations.detectors import logits_with_background

_CLASSES = re.compile(r"cls|class|clf|logit|label|categor|lm_head|vocab")
_OTHERS = re.compile(
    r"box|(?<![a-z])(reg|loc|obj|conf|iou)(?![a-z])|regress|coord|offset|objectness|cent(er|r)|point|embed|feat|latent"
)
_BOX = 4


@dataclass(eq=False)
class _Head:
    """A dimension of an output that some layers write."""

    dim: Dim
    layers: list[str] = field(default_factory=list)

    @property
    def is_classes(self) -> bool | None:
        """Whether the layer's name says that it gives classes. None if the name does not say."""
        for part in self.layers[-1].lower().split(".")[::-1]:
            if _CLASSES.search(part) or _OTHERS.search(part):
                return bool(_CLASSES.search(part))
        return None


def open_inputs(coupling: Coupling, amount: int) -> dict[Dim, int]:
    """Let the input channels grow, and hold the inputs' other axes. Return each with its amount."""
    stored = {dim for leaf in coupling.leaves.values() for axis in leaf.axes for dim in dims(axis)}
    axes, opened = [axis for value in coupling.inputs for axis in value.axes], {}
    for axis in axes:
        free = [dim for dim in dims(axis) if dim in stored and not dim.hold]
        if free and free[-1].size == axis.size:
            opened[free[-1]] = amount
        else:
            hold(axis, MODEL_INPUT if free or not hold_of(axis).cause else hold_of(axis))
    if not opened:
        held = [hold_of(axis) for axis in axes if set(dims(axis)) & stored]
        reason = held[0].reason if held else "no layer's weight has an axis for them alone"
        raise NothingToGrowError(f"can't add input channels: {reason}")
    return opened


def open_outputs(model: nn.Module, coupling: Coupling, amount: int, only: Sequence[str]) -> dict[Dim, int]:
    """Let the classes grow, and hold the outputs' other axes. Return each with its amount."""
    chosen = [head.dim for head in _class_heads(coupling, only)]
    if held := [dim.hold for dim in chosen if dim.hold]:
        raise NothingToGrowError(f"can't add outputs: {held[0].reason}")
    for index, dim in enumerate(chosen):
        if dim.size in logits_with_background(model):
            classes, background = cut(dim, dim.size - 1)
            hold(background, POSITION)
            (chosen[index],) = dims(classes)
    for dim in _output_dims(coupling).difference(chosen):
        hold(dim, MODEL_OUTPUT)
    return dict.fromkeys(chosen, amount)


def _output_dims(coupling: Coupling) -> set[Dim]:
    return {dim for value in coupling.outputs for axis in value.axes for dim in dims(axis)}


def _heads(coupling: Coupling) -> list[_Head]:
    shown = _output_dims(coupling)
    heads: dict[Any, _Head] = {}
    callers = {(leaf, axis): port.value.node for port, leaf, axis in coupling.writers}
    for leaf in coupling.leaves.values():
        for axis in sorted(leaf.written_axes):
            found = [
                dim
                for dim in dims(leaf.axes[axis])
                if dim in shown and not (dim.hold and dim.hold.is_incidental)
            ]
            # A tied weight is named after its first owner, which is not the layer that gives the output.
            node = callers.get((leaf, axis))
            caller = node.meta["module"] if node else ""
            layer = leaf.layer if f"{leaf.layer}.".startswith(f"{caller}.") or not caller else caller
            # A layer that predicts for several anchors, or a box and then classes, has the classes last.
            for dim in found[-1:]:
                heads.setdefault(dim, _Head(dim)).layers.append(layer)
    return list(heads.values())


def _class_heads(coupling: Coupling, only: Sequence[str]) -> list[_Head]:
    """Choose the outputs that are classes: by `only`, or else by their names and their uses."""
    heads = _heads(coupling)
    if not heads:
        raise NothingToGrowError("can't add outputs: no layer's weight has an axis for them alone")
    patterns = [spelling for pattern in only for spelling in (pattern, f"{pattern}.*")]
    if named := [h for h in heads if any(fnmatchcase(layer, p) for layer in h.layers for p in patterns)]:
        heads = named
    read = {
        dim
        for mix in coupling.mixes
        if mix.kind is Mixing.SUM and len(mix.ports) > 1
        for dim in dims(mix.layout)
    }
    boxes = _boxes_before_classes(coupling)
    tests: list[Callable[[_Head], bool]] = [
        lambda head: head.is_classes is not False,
        lambda head: head.dim not in read,
        lambda head: bool(head.is_classes) or head.dim not in boxes,
    ]
    for test in tests:
        heads = list(filter(test, heads)) or heads
    if sizes := {head.dim.size for head in heads if head.is_classes}:
        # An auxiliary head has as many outputs as the main one.
        heads = [head for head in heads if head.is_classes or head.dim.size in sizes - {_BOX}]
    names = some([f"{head.layers[-1]} ({head.dim.size})" for head in heads])
    if not named and len({head.dim.size for head in heads}) > 1:
        raise RequestError(f"can't tell which output holds the classes: {names}; name its layer with only=")
    if (
        not named
        and len(coupling.outputs) > 1
        and all("box" in head.layers[-1] and not head.is_classes for head in heads)
    ):
        raise RequestError(f"no output shows the classes; to add outputs to {names}, name it with only=")
    return heads


def _boxes_before_classes(coupling: Coupling) -> set[Dim]:
    """Find the parts of joined predictions that are a box or an objectness, which precede the classes."""
    found: set[Dim] = set()
    for axis in (resolve(axis) for value in coupling.outputs for axis in value.axes):
        for factor in factors(axis):
            for part in segments(factor)[:-1]:
                found.update(dims(part) if part.size == 1 or part.size % _BOX == 0 else ())
    return found
