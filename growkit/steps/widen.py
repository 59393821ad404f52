"""Widening: more channels in the tensors that the model has."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from torch import nn

from growkit.apply.calibrate import calibrators
from growkit.apply.gradmax import cross_entropy, maximise_gradient
from growkit.couple.coupler import whole_module_types
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import Dim, dims, hold
from growkit.couple.values import Mixing
from growkit.errors import RequestError, VerificationError, some
from growkit.integrations.labels import class_names, name_classes
from growkit.integrations.transformers import has_config
from growkit.limits import MAX_AMOUNT
from growkit.options import Flag, Texts, Whole
from growkit.plan.change import Change
from growkit.plan.planner import Planner, first_plan
from growkit.plan.resizing import AxisGrowth, Fill, Resizing, Run, TensorGrowth
from growkit.plan.sizing import alignment_notes, plan_for
from growkit.plan.widening import Widening
from growkit.reporting.report import GroupChange
from growkit.steps._plan import Attributes, Count, Plan
from growkit.steps._step import Only, Seed, Skip, Step, Strict
from growkit.steps._trial import Proof, Trial
from growkit.trace.containers import map_tensors
from growkit.trace.example import Example
from growkit.trace.explore import trace_model
from growkit.trace.restore import restoring
from growkit.verify.bisection import find_faults
from growkit.verify.precision import promote, raised

_GRADMAX_BATCHES = 8
_Amount = Annotated[Whole, Field(ge=0, le=MAX_AMOUNT)]
_Positive = Annotated[Whole, Field(ge=1, le=MAX_AMOUNT)]


def _parse_total(text: str) -> int:
    """Read 200M or 1.5B. A comma may only separate thousands, since 1,5B can be read in two ways."""
    form = r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,20}(?:\.\d{1,9})?(?:e\d{1,2})?) ?([kmbgt]?)"
    if not (match := re.fullmatch(form, text.strip().lower(), re.ASCII)):
        raise RequestError(f"{text!r} is not a number such as 200M, 1.5B or 3,000,000")
    power = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}[match[2]]
    return int(Decimal(re.sub("[,_]", "", match[1])).scaleb(power))


def _parse_labels(lines: Sequence[str]) -> list[str]:
    """Read lines of CSV, so that a name in double quotes may have a comma."""
    return [name.strip() for row in csv.reader(lines, skipinitialspace=True) for name in row or [""]]


def _first_batches(batches: Any) -> Any:
    return None if batches is None else list(itertools.islice(batches, _GRADMAX_BATCHES))


class Widen(Step):
    """Add channels to the model's layers, or add outputs or inputs. Groups that can't grow exactly are held.

    Args:
        channels: Channels to add to each hidden group, rounded up to the group's granularity.
        ratio: Instead of `channels`, the new width over the old.
        parameters: Instead of either, the total number of parameters to widen to, at most.
        multiple_of: Round each grown width up to a multiple of this.
        outputs: Output classes or channels to add.
        labels: Instead of `outputs`, the names of classes to add.
        inputs: Input channels or features to add.
        native: Grow a model that has a config only in ways that the config can state.
        init: "preserve", "split", "gradmax" or "zero", which are exact, or "random", which is not.
        only: Glob patterns of layers; only the channels that they write grow.
        skip: Glob patterns of layers that keep their shape.
        strict: Raise if a group fails verification, instead of holding it with a warning.
        batches: For gradmax; the first eight are used.
        loss: For gradmax: `loss(model, batch)`. By default a batch is (inputs, labels), with cross-entropy.
    """

    kind = "widen"
    amounts = ("channels", "ratio", "parameters", "outputs", "labels", "inputs")

    channels: Annotated[
        _Positive | None, Flag(short="-n"), Field(description="Channels to add to each hidden group.")
    ] = None
    ratio: Annotated[
        Annotated[float, Field(gt=1, le=MAX_AMOUNT, allow_inf_nan=False)] | None,
        Field(description="Instead of --channels: the new width over the old, such as 1.5."),
    ] = None
    parameters: Annotated[
        Annotated[Whole, Field(ge=1)] | None,
        Flag("COUNT", parse=_parse_total),
        Field(description="Instead of either: the total to widen to, such as 200M."),
    ] = None
    multiple_of: Annotated[_Positive, Field(description="Round new widths up to a multiple.")] = 1
    outputs: Annotated[_Amount, Field(description="Output classes or channels to add.")] = 0
    labels: Annotated[
        Texts, Flag("A,B", parse=_parse_labels), Field(description="Named classes to add.")
    ] = ()
    inputs: Annotated[_Amount, Field(description="Input channels to add.")] = 0
    native: Annotated[
        bool, Field(description="Grow a model only as its config can state (the default), or freely.")
    ] = True
    init: Annotated[
        Literal["preserve", "random", "zero", "split", "gradmax"],
        Field(description="For channels, random changes the function, and zero never learns."),
    ] = "preserve"
    seed: Seed = 0
    only: Only = ()
    skip: Skip = ()
    strict: Strict = False
    batches: Annotated[list[Any] | None, BeforeValidator(_first_batches)] = None
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not any(getattr(self, name) for name in self.amounts):
            raise RequestError("say how much to grow: channels, ratio, parameters, outputs or inputs")
        if len(widths := [name for name in self.amounts[:3] if getattr(self, name)]) > 1:
            raise RequestError(f"give {widths[0]} or {widths[1]}, not both")
        if (self.init == "gradmax") != (self.batches is not None):
            raise RequestError('init="gradmax" and batches= go together, in Python')
        if odd := [label for label in self.labels if not label.strip() or len(label.splitlines()) > 1]:
            raise RequestError(f"a label is a name on one line; got {odd[0]!r:.60}")
        if repeated := [label for label, count in Counter(self.labels).items() if count > 1]:
            raise RequestError(f"the label {repeated[0]!r:.60} is given twice")
        if self.labels and self.outputs not in (0, len(self.labels)):
            raise RequestError(
                f"{len(self.labels)} label(s) can't name {self.outputs} outputs; leave outputs out"
            )
        return self

    @property
    def is_exact(self) -> bool:
        return self.init != "random"

    @property
    def needs_gradients(self) -> bool:
        return self.batches is not None

    def widening(self, protect: tuple[str, ...] = ()) -> Widening:
        """Return what the planner needs of the options."""
        given: dict[str, Any] = {
            field.name: getattr(self, field.name) for field in fields(Widening) if field.name in vars(self)
        }
        return replace(Widening(**given), outputs=self.outputs or len(self.labels), protect=protect)

    def prove(self, trial: Trial) -> Proof:
        widening = self.widening(trial.protect)
        names = class_names(trial.model) if widening.outputs else []
        if known := [label for label in self.labels if label in names]:
            raise RequestError(f"the model has the class {known[0]!r} already; give the new classes only")
        proof = self._proved(trial, *plan_for(trial.model, trial.trace, widening, trial.notes))
        if self.labels:
            trial.notes.append(_new_classes(trial.model, proof.plan.change, self.labels))
        if self.outputs and any(path.endswith("vocab_size") for path in proof.plan.change.attributes):
            trial.notes.append("the new outputs have no tokens; --tokens or growkit.Tokens adds both")
        if names:
            proof.afterwards.append(partial(name_classes, old=names, labels=self.labels))
        return proof

    def _proved(self, trial: Trial, planner: Planner, resizing: Resizing) -> Proof:
        """Verify the planner's result. If it fails, hold the groups at fault and plan again."""
        while resizing.tensors:
            plan = WidenPlan.of(resizing, planner.request)
            tensors = trial.grow(plan)
            is_calibrated = self.init not in ("random", "zero")
            found = trial.difference(
                plan, tensors, calibrators(planner.coupling, plan.change, tensors) if is_calibrated else {}
            )
            if trial.passes(plan, found):
                if self.batches is not None:
                    with trial.installed(plan, tensors) as grown:
                        batches = [map_tensors(batch, raised) for batch in self.batches]
                        maximise_gradient(grown, plan.change, tensors, batches, self.loss or cross_entropy)
                trial.notes += planner.notes + _dropout_notes(planner)
                trial.notes += alignment_notes(trial.model, planner)
                held = {layer for group in planner.groups if group.dim.hold for layer in group.layers}
                return trial.proof(plan, tensors, found, _changes(planner, resizing), held)
            del tensors
            self._hold_faults(trial, planner)
            resizing = planner.plan()
        raise planner.nothing_to_grow()

    def _hold_faults(self, trial: Trial, planner: Planner) -> None:
        failures: dict[Dim, str] = {}

        def passes(part: Collection[Dim]) -> bool:
            plan = WidenPlan.of(planner.plan(part), planner.request)
            if trial.passes(plan, trial.difference(plan, trial.grow(plan))):
                return True
            failures.update(dict.fromkeys(part, trial.failure))
            return False

        overall, roots = trial.failure, list(planner.amounts)
        if not passes([]):
            raise VerificationError(
                f"the model gives another result on each call, even in eval mode: {trial.failure}; "
                "switch off its randomness or the state that it keeps"
            )
        if planner.detector[0] and passes(roots):
            raise VerificationError(
                f"new classes change this detector's results ({overall}), as when it keeps every box; "
                "set its score_thresh to 0.001 or more while it grows"
            )
        faults = find_faults(roots, passes)
        names = [group.name for group in planner.groups if planner.sizes.roots_of(group.dim).keys() & faults]
        if self.strict:
            raise VerificationError(
                f"growing {some(names)} is not exact: {overall}; "
                "without strict, those groups are held and the others grow"
            )
        for root in faults:
            hold(root, Hold(Cause.VERIFICATION, f"it failed verification: {failures.get(root, overall)}"))
        trial.notes.append(f"held after failing verification: {some(names)}")


class _StoredGrowth(BaseModel):
    """A `TensorGrowth`, with each axis as its number and the place of its runs in the plan's table."""

    axes: list[tuple[Count, Count]]
    std: float = 0.0
    scaled_by: str | None = None
    factor: float = 1.0
    offset: float = 0.0
    padding_row: Count | None = None
    correction: Count = 0
    shift: float = 0.0
    values: tuple[float, ...] | None = None

    def growth(self, table: list[tuple[Run, ...]]) -> TensorGrowth:
        axes = tuple(AxisGrowth(axis, table[place]) for axis, place in self.axes)
        return TensorGrowth(axes, **{name: value for name, value in vars(self).items() if name != "axes"})


class WidenPlan(Plan):
    kind = "widen"

    # What was asked for, so that a corrected architecture can be planned for again.
    request: Widening
    tensors: dict[str, _StoredGrowth]
    inputs: dict[int, _StoredGrowth] = Field(default_factory=dict)
    outputs: dict[int, _StoredGrowth] = Field(default_factory=dict)
    # Most lists of runs recur in many tensors, so each is stored once.
    runs: list[list[tuple[Count, Count, Count, Fill] | tuple[Count, Count, Count, Fill, Count]]]
    attributes: Attributes
    seed: Count = 0

    @classmethod
    def of(cls, resizing: Resizing, request: Widening) -> Self:
        table: dict[tuple[Run, ...], int] = {}

        def stored(growth: TensorGrowth) -> dict[str, Any]:
            return vars(growth) | {
                "axes": [(a.axis, table.setdefault(a.runs, len(table))) for a in growth.axes]
            }

        growths: dict[str, Any] = {
            part: {key: stored(growth) for key, growth in getattr(resizing, part).items()}
            for part in ("tensors", "inputs", "outputs")
        }
        runs: Any = [[tuple(run)[: 4 + bool(run.dropped)] for run in runs] for runs in table]
        return cls(request=request, runs=runs, attributes=resizing.attributes, seed=resizing.seed, **growths)

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        for runs in self.runs:
            for run, _, start in AxisGrowth(0, tuple(Run(*run) for run in runs)).placed():
                if run.span > start + run.kept or (run.added and not run.span):
                    raise ValueError(f"{list(run)} is not a run")
        growths = (*self.tensors.values(), *self.inputs.values(), *self.outputs.values())
        if any(place >= len(self.runs) for growth in growths for _, place in growth.axes):
            raise ValueError("an axis refers to runs that are not there")
        return self

    def record(self) -> Change:
        table = [tuple(Run(*run) for run in runs) for runs in self.runs]

        def growths(stored: dict[Any, _StoredGrowth]) -> dict[Any, TensorGrowth]:
            return {key: each.growth(table) for key, each in stored.items()}

        return Change(
            tensors=growths(self.tensors),
            inputs=growths(self.inputs),
            outputs=growths(self.outputs),
            attributes=self.attributes,
            seed=self.seed,
            may_widen_other_outputs=bool(self.request.only),
        )

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(
            tensors={name: growth for name, growth in self.tensors.items() if name not in names},
            attributes={path: values for path, values in self.attributes.items() if path not in names},
        )

    def replanned(self, model: nn.Module, example: Example) -> Self:
        """Plan again, since each class keeps its sizes under other attribute names."""
        with restoring(model):
            trace = trace_model(model, promote(model, example), whole_module_types())
            return self.of(first_plan(model, trace, self.request, [])[1], self.request)


def _new_classes(model: nn.Module, change: Change, labels: Sequence[str]) -> str:
    """Return the report's note on the numbers of named classes."""
    if has_config(model) and "config.num_labels" not in change.attributes:
        raise RequestError(
            f"the outputs of {type(model).__name__} are not named classes; use outputs instead"
        )
    counts = [axis.old_size for growth in change.outputs.values() for axis in growth.axes]
    counts += [old for path, (old, _) in change.attributes.items() if path.endswith(("labels", "classes"))]
    if not counts:
        return f"the new classes follow the old ones: {some(list(labels), 8)}"
    return f"new classes: {some([f'{name} is {index}' for index, name in enumerate(labels, counts[0])], 8)}"


def _dropout_notes(planner: Planner) -> list[str]:
    """Name the dropout layers that act on new channels before a LayerNorm."""
    centred = {
        dim for mix in planner.coupling.mixes if mix.kind is Mixing.LAYER_NORM for dim in dims(mix.layout)
    }
    dropped = [
        node.meta["module"]
        for node, value in planner.coupling.values.items()
        if "dropout" in node.meta.get("operation", "")
        and node.kwargs.get("p")
        and any(dim in centred and dim in planner.growth for axis in value.axes for dim in dims(axis))
    ]
    note = f"dropout on new channels before a LayerNorm adds noise in train mode: {some(dropped, 2)}"
    return [note] if dropped else []


def _changes(planner: Planner, resizing: Resizing) -> list[GroupChange]:
    """The report's row for each group, and for each layer of a detector that has rows for its classes."""
    changes, class_layers = [], [layer.path for layer in planner.detector[0]]
    for path in class_layers:
        rows = resizing.tensors[f"{path}.weight"].axes[-1]
        added = rows.new_size - rows.old_size
        changes.append(
            GroupChange(
                path, rows.old_size, rows.new_size, added, added // planner.request.outputs, None, None
            )
        )
    for group in (group for group in planner.groups if set(group.writers).isdisjoint(class_layers)):
        why, added = group.dim.hold, planner.growth.get(group.dim, 0) * group.unit
        asked = planner.exact_amounts.get(group.dim) or planner.request.wanted(group.width)
        asked = added if planner.request.rounds_down and group.dim not in planner.exact_amounts else asked
        reason, cause = (why.reason, why.cause.name.lower()) if why else (None, None)
        changes.append(
            GroupChange(
                group.name, group.width, group.width + added, asked, planner.granularity(group), reason, cause
            )
        )
    return changes
