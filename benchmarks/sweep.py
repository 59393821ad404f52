"""Grow many models, one result a line. A sweep that is stopped goes on where it was."""

import argparse
import gc
import json
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from checks import dead_channels, idle_parameters, output_difference
from torch import nn

import growkit
from growkit.errors import NothingToGrowError
from growkit.trace.example import Example
from growkit.trace.explore import trace_model

RESULTS = Path(__file__).parent / "results"
TOLERANCE = 1e-4
Row = dict[str, Any]


def measure(
    model: nn.Module, inputs: Any, then: Callable[[nn.Module], Row] | None = None, **options: Any
) -> Row:
    """Exactness is measured here again, on inputs that growkit has not seen."""
    depth = measure_depth(model, inputs)
    return {**_measure_width(model, inputs, then, options), "depth": depth}


def _measure_width(
    model: nn.Module, inputs: Any, then: Callable[[nn.Module], Row] | None, options: Row
) -> Row:
    try:
        grown = growkit.expand(model, inputs, **{"channels": 8, **options})
    except NothingToGrowError as error:
        return {"status": "nothing grows", "share": 0.0, "held": [[1, "no_fill", str(error)]]}
    unseen = Example.of(inputs).fresh(seed=99)
    row: Row = {"difference": output_difference(model, grown, unseen)}
    shapes = {name: parameter.shape for name, parameter in model.named_parameters() if parameter.ndim > 1}
    row["share"] = sum(grown.get_parameter(name).shape != shape for name, shape in shapes.items()) / len(
        shapes
    )
    report = growkit.report(grown)
    row["grown"] = sum(group.after > group.before for group in report.groups)
    row["held"] = _reasons(report.groups)
    row["notes"] = report.notes
    row |= then(grown) if then else {}
    if row["difference"] > TOLERANCE:
        # A deep random network can amplify float32 rounding; a real fault stays in float64.
        precise = unseen.to(torch.float64)
        again = growkit.expand(model.double(), precise, **{"channels": 8, **options})
        row["difference_float64"] = output_difference(model, again, precise)
        model.float()
    row["dead"] = dead_channels(grown, inputs, trace_model(model, Example.of(inputs)).train_modules)
    is_exact = row["difference"] <= TOLERANCE or row["difference_float64"] < 1e-6
    return {"status": "wrong" if not is_exact else "dead" if row["dead"] else "ok", **row}


def measure_depth(model: nn.Module, inputs: Any) -> Row:
    """Two new blocks: are they exact on unseen inputs, do they learn, and does the saved model load?"""
    try:
        deep = growkit.deepen(model, inputs, 2)
    except growkit.GrowkitError as error:
        return {"status": "no blocks" if "no block list" in str(error) else "refused", "why": str(error)}
    unseen = Example.of(inputs).fresh(seed=99)
    with tempfile.TemporaryDirectory() as folder:
        growkit.save(deep, folder)
        is_native = Path(folder, "config.json").exists() and hasattr(model, "from_pretrained")
        again = type(model).from_pretrained(folder) if is_native else growkit.load(folder, model)
        difference = output_difference(model, again, unseen)
    del again
    idle = idle_parameters(deep, inputs)
    status = "wrong" if difference > TOLERANCE else "dead" if idle else "ok"
    return {"status": status, "difference": difference, "native": is_native, "dead": idle}


def _reasons(groups: Sequence[Any]) -> list[list[Any]]:
    """Count, cause and one example for each kind of reason, the model's own inputs and outputs aside."""
    counts: Counter[str] = Counter()
    first = {}
    for group in groups:
        if group.held and group.cause != "interface":
            kind = "".join(letter for letter in group.held if not letter.isdigit())
            counts[kind] += 1
            first.setdefault(kind, group)
    return [
        [count, first[kind].cause, first[kind].held, first[kind].name] for kind, count in counts.most_common()
    ]


def read(title: str) -> dict[str, Row]:
    file = RESULTS / f"{title}.jsonl"
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
    return {row["name"]: row for row in rows}


def main(title: str, names: Sequence[str], one: Callable[[str], Row]) -> None:
    parser = argparse.ArgumentParser(description=f"Grow every model of the {title} sweep.")
    parser.add_argument("names", nargs="*", help="measure just these, again")
    chosen = parser.parse_args().names
    warnings.simplefilter("ignore")
    for name in chosen or [name for name in names if name not in read(title)]:
        torch.manual_seed(0)
        began = time.process_time()
        try:
            row = {"name": name, **one(name)}
        except Exception as error:
            row = {"name": name, "status": "crash", "error": repr(error)[:300]}
        print(f"{time.process_time() - began:.0f} s", json.dumps(row), flush=True)
        rows = read(title) | {name: row}
        (RESULTS / f"{title}.jsonl").write_text("".join(json.dumps(rows[key]) + "\n" for key in sorted(rows)))
        gc.collect()
    for part in (list(read(title).values()), [row.get("depth", row) for row in read(title).values()]):
        print(dict(Counter(row["status"] for row in part)))
