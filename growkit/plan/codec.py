"""Steps as JSON. Decoding raises ValueError, KeyError or TypeError for anything malformed."""

from typing import Any

from growkit.plan.steps import AddLayers, AxisGrowth, Fill, Run, Step, TensorGrowth, Widen

_DEFAULTS: dict[str, Any] = {"std": 0.0, "scaled_by": None, "factor": 1.0, "offset": 0.0}


def encode_step(step: Step) -> dict[str, Any]:
    if isinstance(step, AddLayers):
        return {"kind": step.kind, "layers": list(step.layers), "exact": step.exact, "seed": step.seed}
    # Most lists of runs recur in many tensors, so each is written once.
    table: dict[tuple[Run, ...], int] = {}

    def encode(growth: TensorGrowth) -> dict[str, Any]:
        axes = [[axis.axis, table.setdefault(axis.runs, len(table))] for axis in growth.axes]
        return {
            "axes": axes,
            **{key: v for key, default in _DEFAULTS.items() if (v := getattr(growth, key)) != default},
        }

    return {
        "kind": "widen",
        "seed": step.seed,
        "request": step.request,
        "attributes": step.attributes,
        "tensors": {name: encode(growth) for name, growth in step.tensors.items()},
        "inputs": {str(index): encode(growth) for index, growth in step.inputs.items()},
        "outputs": {str(index): encode(growth) for index, growth in step.outputs.items()},
        "runs": list(table),
    }


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _run(kept: Any, added: Any, span: Any, fill: Any) -> Run:
    run = Run(_count(kept), _count(added), _count(span), Fill(fill))
    if run.span > run.kept or (run.added and not run.span):
        raise ValueError(f"{list(run)} is not a run")
    return run


def decode_step(data: dict[str, Any]) -> Step:
    if data["kind"] in ("lateral", "depth"):
        return AddLayers(
            data["kind"], tuple(map(str, data["layers"])), bool(data["exact"]), _count(data["seed"])
        )
    if data["kind"] != "widen":
        raise ValueError(f"unknown kind of step {data['kind']!r}")
    table = [tuple(_run(*run) for run in runs) for runs in data["runs"]]

    def decode(entry: dict[str, Any]) -> TensorGrowth:
        axes = tuple(AxisGrowth(_count(axis), table[_count(runs)]) for axis, runs in entry["axes"])
        std, factor, offset = (float(entry.get(key, _DEFAULTS[key])) for key in ("std", "factor", "offset"))
        return TensorGrowth(axes, std, entry.get("scaled_by"), factor, offset)

    return Widen(
        tensors={name: decode(entry) for name, entry in data["tensors"].items()},
        attributes={path: (old, new) for path, (old, new) in data["attributes"].items()},
        seed=_count(data["seed"]),
        inputs={int(index): decode(entry) for index, entry in data["inputs"].items()},
        outputs={int(index): decode(entry) for index, entry in data["outputs"].items()},
        request=dict(data["request"]),
    )
