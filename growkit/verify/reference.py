"""What a model computes on each of its paths, and how far a grown one is from that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.apply.tensors import grow_tensor, old_part
from growkit.errors import Attempt, VerificationError
from growkit.plan.change import Change
from growkit.plan.resizing import Resizing
from growkit.trace.containers import output_tensors
from growkit.trace.example import Example, Examples
from growkit.trace.explore import trace_model
from growkit.trace.graph import Trace
from growkit.trace.modes import SideEffectGuard
from growkit.trace.paths import Path, PathKind
from growkit.trace.restore import restoring
from growkit.trace.tensors import count_parameters
from growkit.verify.difference import difference
from growkit.verify.fresh_inputs import fresh_paths, refreshed
from growkit.verify.per_block import old_entries
from growkit.verify.precision import full_precision, raised

# From this many parameters on, each pass takes many seconds, and only the traced paths are run.
_NO_FRESH_INPUTS_FROM = 10**9


def run(model: nn.Module, path: Path | Example, mode: Any = None) -> list[torch.Tensor]:
    """Return the model's outputs on a path, at full precision. The model is left as it was."""
    own = (path if isinstance(path, Path) else Path(path)).cloned()
    with restoring(model), full_precision():
        return list(output_tensors(own.call(model, mode)))


def widen_example(example: Example, step: Resizing) -> Example:
    """Return the example for the grown model: with noise in new input channels, and its method's new name."""
    if isinstance(step, Change) and step.moved:
        example = Example(example.args, example.kwargs, method=step.renamed(example.method))
    places = iter(range(len(example.tensors())))

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        growth = step.inputs.get(next(places))
        fits = growth and all(tensor.shape[a.axis :][:1] == (a.old_size,) for a in growth.axes)
        return grow_tensor("input", {"input": tensor}, growth, step) if growth and fits else tensor

    return example.map(widened) if step.inputs else example


def _old_part(tensor: torch.Tensor, old: torch.Tensor, step: Resizing) -> torch.Tensor:
    """Return an output without the classes that the step added."""
    for growth in step.outputs.values() if tensor.shape != old.shape else ():
        if all(tensor.shape[axis.axis :][:1] == (axis.new_size,) for axis in growth.axes):
            return old_part(tensor, growth)
    return tensor


def follow(path: Path, steps: Sequence[Resizing]) -> Path:
    """Return the same path through the model that these steps have grown."""
    for step in steps:
        path = replace(path, example=widen_example(path.example, step))
        path = path.following(step.successors) if isinstance(step, Change) else path
    return path


class Case(NamedTuple):
    """A path, and what the original model returns on it."""

    path: Path
    outputs: list[torch.Tensor]
    # The traced path whose calls it makes, or None for fresh inputs.
    traced: int | None = None


class Reference:
    """The original's outputs on each traced path, and on fresh inputs: an example can hide a fault."""

    def __init__(self, model: nn.Module, examples: Example | Examples, trace: Trace | None = None) -> None:
        trace = trace or trace_model(model, examples)
        self.cases: list[Case] = []
        for index, path in enumerate(traced.path for traced in trace.paths):
            # A constant example, such as zeros, shows nothing of what a new row does.
            if any(t.numel() > 1 and t.is_floating_point() and not t.std() for t in path.tensors()):
                index = None if self._add_first(model, [refreshed(path)], index) else index  # type: ignore[assignment]
            if path.kind is PathKind.GIVEN:
                self.cases.append(Case(path, _checkable(run(model, path), path), index))
            elif path.kind is not PathKind.INNER:
                self._add_first(model, [path], index)
        if count_parameters(model) < _NO_FRESH_INPUTS_FROM:
            for path in trace.repeats:
                self._add_first(model, [refreshed(path), path])
            for path in (traced.path for traced in trace.paths if traced.path.kind is PathKind.GIVEN):
                self._add_first(model, fresh_paths(path))

    def _add_first(self, model: nn.Module, paths: Iterable[Path], index: int | None = None) -> bool:
        """Add the first of the paths that runs. Not every model takes noise, or another size."""
        for path in paths:
            with Attempt("the original model on fresh inputs"):
                outputs = _checkable(
                    run(model, path, SideEffectGuard() if torch.cuda.is_initialized() else None), path
                )
                self.cases.append(Case(path, outputs, index))
                return True
        return False

    def in_float64(self, model: nn.Module) -> "Reference":
        """Return the same cases for a model that has been raised to float64."""
        precise = object.__new__(Reference)
        paths = [case.path.map(lambda tensor: raised(tensor, torch.float64)) for case in self.cases]
        vars(precise).update(vars(self), cases=[Case(path, run(model, path)) for path in paths])
        return precise

    def difference(
        self,
        grown: nn.Module,
        steps: Sequence[Resizing],
        watcher: Callable[[int | None], Any] = lambda index: None,
        cases: Sequence[Case] | None = None,
    ) -> float:
        """Return the largest difference over the cases. `watcher` gives the mode for a traced path."""
        worst, adds_classes = 0.0, any(step.outputs for step in steps)
        may_widen = any(step.may_widen_other_outputs for step in steps)
        added = sum(len(step.added) for step in steps if isinstance(step, Change))
        # Without the record of a growth, as for an ordinary folder, blocks may have been added too.
        may_add_outputs = added or not all(isinstance(step, Change) for step in steps)

        def trimmed(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
            for step in reversed(steps):
                new = _old_part(new, old, step)
            return new

        for path, expected, index in self.cases if cases is None else cases:
            is_given = path.kind in (PathKind.GIVEN, PathKind.TRAINING)
            if adds_classes and not is_given:
                continue  # Such a path may well end in a softmax, which new classes change.
            outputs = run(grown, follow(path, steps), watcher(index))
            if may_add_outputs:
                outputs = old_entries(expected, outputs, added, trimmed)
            if len(outputs) == len(expected):
                outputs = list(map(trimmed, outputs, expected))
            # Where classes and positions share an axis, their places are known only for the example.
            if (may_widen and not is_given) or (adds_classes and index is None):
                outputs = [
                    new if new.shape == old.shape else old
                    for old, new in zip(expected, outputs, strict=False)
                ]
            worst = max(worst, difference(expected, outputs))
        return worst


def _checkable(outputs: list[torch.Tensor], path: Path) -> list[torch.Tensor]:
    if any(tensor.isnan().any() for tensor in outputs):
        raise VerificationError(
            f"before any growth {path.label} has NaN in its output, so growth can't be checked; "
            "give an example of real inputs"
        )
    if not any(tensor.numel() for tensor in outputs):
        raise VerificationError(
            f"the output of {path.label} is empty on this example, so growth can't be checked; "
            "give an example on which it finds something"
        )
    return outputs
