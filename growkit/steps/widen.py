"""Widening: more channels in the tensors that the model has."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from growkit.apply.calibrate import calibrators
from growkit.apply.gradmax import cross_entropy, maximise_gradient
from growkit.couple.coupler import whole_module_types
from growkit.couple.holds import Cause, Hold
from growkit.couple.layout import Dim, dims, hold
from growkit.couple.values import Mixing
from growkit.errors import (
    CheckpointError,
    RequestError,
    VerificationError,
    first_line,
    some,
)
from growkit.plan.planner import Planner, first_plan
from growkit.plan.request import Request
from growkit.plan.resizing import AxisGrowth, Fill, Resizing, Run, TensorGrowth
from growkit.plan.sizing import alignment_notes, plan_for
from growkit.reporting.report import GroupChange
from growkit.steps._step import Step, count
from growkit.steps._trial import Growth, Trial
from growkit.trace.containers import map_tensors
from growkit.trace.example import Example
from growkit.trace.explore import trace_model
from growkit.trace.restore import restoring
from growkit.verify.bisection import find_faults
from growkit.verify.precision import promote, raised

_DEFAULTS: dict[str, Any] = {
    "std": 0.0,
    "scaled_by": None,
    "factor": 1.0,
    "offset": 0.0,
    "padding_row": None,
    "correction": 0,
    "shift": 0.0,
}


@dataclass(frozen=True)
class Widen(Step):
    kind = "widen"
    # What was asked for, so that the step can be planned again for a corrected architecture.
    request: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def check(cls, request: Request) -> None:
        if not request.has_amount:
            raise RequestError("say how much to grow: channels, ratio, parameters, outputs or inputs")
        if request.init == "copy":
            raise RequestError('init="copy" is for new blocks; copies of channels are init="split"')
        if (request.init == "gradmax") != (request.batches is not None):
            raise RequestError('init="gradmax" and batches= go together')

    @classmethod
    def propose(cls, trial: Trial) -> Growth:
        request = trial.request
        planner, plan = plan_for(trial.model, trial.trace, request, trial.notes)
        while plan.tensors:
            step = cls._of(plan, planner.request)
            tensors = trial.grow(step)
            is_calibrated = request.init not in ("random", "zero")
            found = trial.difference(
                step, tensors, calibrators(planner.coupling, step, tensors) if is_calibrated else {}
            )
            if trial.passes(step, found):
                if request.batches is not None:
                    with trial.installed(step, tensors) as grown:
                        batches = [map_tensors(batch, raised) for batch in request.batches]
                        maximise_gradient(grown, step, tensors, batches, request.loss or cross_entropy)
                trial.notes += planner.notes + _training_notes(trial, planner, step)
                trial.notes += alignment_notes(trial.model, planner)
                held = {layer for group in planner.groups if group.dim.hold for layer in group.layers}
                return trial.growth(step, tensors, found, _changes(planner), held)
            del tensors
            cls._hold_faults(trial, planner)
            plan = planner.plan()
        raise planner.nothing_to_grow()

    @classmethod
    def _of(cls, plan: Resizing, request: Request) -> Self:
        return cls(request.stored(), **vars(plan))

    @classmethod
    def _hold_faults(cls, trial: Trial, planner: Planner) -> None:
        failures: dict[Dim, str] = {}

        def passes(part: Collection[Dim]) -> bool:
            step = cls._of(planner.plan(part), trial.request)
            if trial.passes(step, trial.difference(step, trial.grow(step))):
                return True
            failures.update(dict.fromkeys(part, trial.failure))
            return False

        overall, roots = trial.failure, list(planner.amounts)
        if not passes([]):
            raise VerificationError(
                f"the model gives another result on each call, even in eval mode: {trial.failure}; "
                "switch off its randomness or the state that it keeps"
            )
        faults = find_faults(roots, passes)
        names = [group.name for group in planner.groups if planner.sizes.roots_of(group.dim).keys() & faults]
        if trial.request.strict:
            raise VerificationError(
                f"growing {some(names)} is not exact: {overall}; "
                "without strict, those groups are held and the others grow"
            )
        for root in faults:
            hold(root, Hold(Cause.VERIFICATION, f"it failed verification: {failures.get(root, overall)}"))
        trial.notes.append(f"held after failing verification: {some(names)}")

    def replanned(self, model: nn.Module, example: Example) -> Self:
        """Each class keeps its sizes under other attribute names."""
        try:
            request = Request(**self.request)
        except TypeError as error:
            raise CheckpointError(f"the stored request is damaged ({first_line(error)})") from error
        with restoring(model):
            trace = trace_model(model, promote(model, example), whole_module_types())
            return self._of(first_plan(model, trace, request, [])[1], request)

    def encode(self) -> dict[str, Any]:
        # Most lists of runs recur in many tensors, so each is written once.
        table: dict[tuple[Run, ...], int] = {}

        def encode(growth: TensorGrowth) -> dict[str, Any]:
            axes = [[axis.axis, table.setdefault(axis.runs, len(table))] for axis in growth.axes]
            given = {key: v for key, default in _DEFAULTS.items() if (v := getattr(growth, key)) != default}
            return {"axes": axes, **given}

        return {
            "seed": self.seed,
            "request": self.request,
            "attributes": self.attributes,
            "tensors": {name: encode(growth) for name, growth in self.tensors.items()},
            "inputs": {str(index): encode(growth) for index, growth in self.inputs.items()},
            "outputs": {str(index): encode(growth) for index, growth in self.outputs.items()},
            "runs": list(table),
        }

    @classmethod
    def decode(cls, data: dict[str, Any]) -> Self:
        table = [tuple(_run(*run) for run in runs) for runs in data["runs"]]

        def decode(entry: dict[str, Any]) -> TensorGrowth:
            axes = tuple(AxisGrowth(count(axis), table[count(runs)]) for axis, runs in entry["axes"])
            std, factor, offset, shift = (
                float(entry.get(key, _DEFAULTS[key])) for key in ("std", "factor", "offset", "shift")
            )
            row = count(entry["padding_row"]) if "padding_row" in entry else None
            correction = count(entry.get("correction", 0))
            return TensorGrowth(axes, std, entry.get("scaled_by"), factor, offset, row, correction, shift)

        return cls(
            dict(data["request"]),
            tensors={name: decode(entry) for name, entry in data["tensors"].items()},
            attributes={path: (old, new) for path, (old, new) in data["attributes"].items()},
            seed=count(data["seed"]),
            inputs={int(index): decode(entry) for index, entry in data["inputs"].items()},
            outputs={int(index): decode(entry) for index, entry in data["outputs"].items()},
        )


def _training_notes(trial: Trial, planner: Planner, step: Resizing) -> list[str]:
    """Where train mode does what verification switches off."""
    modules, notes = dict(trial.trace.modules), []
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
    if dropped:
        notes.append(
            f"dropout on new channels before a LayerNorm adds noise in train mode: {some(dropped, 2)}"
        )
    if normed := [
        name
        for name in step.tensors
        if name.endswith(("._u", "weight_u")) and name.rpartition(".")[0] in modules
    ]:
        notes.append(f"in train mode, spectral norm sees the new weights, and may rescale: {some(normed, 2)}")
    return notes


def _run(kept: Any, added: Any, span: Any, fill: Any) -> Run:
    run = Run(count(kept), count(added), count(span), Fill(fill))
    if run.span > run.kept or (run.added and not run.span):
        raise ValueError(f"{list(run)} is not a run")
    return run


def _changes(planner: Planner) -> list[GroupChange]:
    changes = []
    for group in planner.groups:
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
