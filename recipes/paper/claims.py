"""The paper's figures and claims, and how a set of results judges them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from statistics import fmean, stdev
from typing import NamedTuple

from growkit.recipes.reporting.results import Row
from growkit.recipes.reporting.tables import AAC, AT_GROWTH, BWT, Column

# By experiment, then by label.
Rows = Mapping[str, Mapping[str, Row]]
_EXPANDED = ("SGD+LayExp", "EWC+LayExp", "LwF+LayExp", "PRE-DFKD+LayExp", "SparseGrow")


def _expanded(*pairs: tuple[float, float]) -> dict[str, tuple[float, float]]:
    return dict(zip(_EXPANDED, pairs, strict=True))


# AAC and BWT as the paper prints them.
_PUBLISHED = {
    "table1": {
        "SGD": (0.666, -0.424),
        "SGD+LatConn": (0.424, -0.747),
        "SGD+IDGrow": (0.373, -0.814),
        "SGD+LayExp": (0.679, -0.406),
    },
    "table2": {
        "SGD": (0.4556, -0.5739),
        "EWC": (0.4816, -0.5454),
        "LwF": (0.3976, -0.6387),
        "PackNet": (0.5163, -0.5049),
        "PRE-DFKD": (0.3941, -0.6392),
        "AdaptCL": (0.5016, -0.2532),
        "SGD+LatConn": (0.4474, -0.6799),
        "SGD+IDGrow": (0.3822, -0.6532),
        "SGD+LayExp": (0.4632, -0.5658),
        "SGD+LayExp+ODInit": (0.4683, -0.5598),
        "EWC+LayExp": (0.4703, -0.5571),
        "LwF+LayExp": (0.3941, -0.6426),
        "PRE-DFKD+LayExp": (0.4064, -0.6248),
        "EWC+LayExp+ODInit": (0.4755, -0.5498),
        "LwF+LayExp+ODInit": (0.3971, -0.6405),
        "PRE-DFKD+LayExp+ODInit": (0.4199, -0.6196),
        "SparseGrow": (0.5256, -0.2066),
    },
    "table3-freshstale": _expanded(
        (0.617, -0.45), (0.694, -0.36), (0.641, -0.424), (0.703, -0.2), (0.737, -0.273)
    ),
    "table3-domainnet": _expanded(
        (0.464, -0.657), (0.463, -0.661), (0.434, -0.699), (0.446, -0.475), (0.624, -0.283)
    ),
    "table4-mnist": _expanded(
        (0.309, -0.917), (0.309, -0.917), (0.309, -0.917), (0.33, -0.839), (0.412, -0.623)
    ),
    "table4-cifar": _expanded(
        (0.303, -0.753), (0.113, -0.179), (0.305, -0.752), (0.303, -0.691), (0.322, -0.665)
    ),
}
_SAME_TASKS = {"permuted-12": "table2", "class-mnist": "table4-mnist"}
# A smaller difference counts as none, however steady it is.
_LEAST_DIFFERENCE = 0.005
# Sparse training keeps the accuracy if it loses less than this.
_TOLERATED_LOSS = 0.01


def published(experiment: str) -> Mapping[str, tuple[float, float]]:
    key = experiment.removesuffix("-resnet")
    return _PUBLISHED.get(_SAME_TASKS.get(key, key), {})


class Evidence(NamedTuple):
    experiment: str
    comparison: str
    difference: str
    verdict: str


def compare(
    rows: Rows, experiment: str, first: str, second: str, column: Column, margin: float = 0
) -> Iterator[Evidence]:
    """Whether `first` is above `second` less `margin`. Runs of one seed share tasks, and are paired."""
    found = rows.get(experiment, {})
    if first not in found or second not in found:
        return
    ours, theirs = (
        {run["config"]["seed"]: column.measure(run) for run in found[k].runs} for k in (first, second)
    )
    if not (differences := [ours[seed] - theirs[seed] for seed in ours if seed in theirs]):
        return
    mean = fmean(differences)
    text, verdict = f"{round(mean, 3) + 0.0:+.3f}", "one seed: no verdict"
    if len(differences) > 1:
        error = stdev(differences) / len(differences) ** 0.5
        noise = 2 * error if margin else max(2 * error, _LEAST_DIFFERENCE)
        text += f" ± {error:.3f}"
        verdict = (
            "holds" if mean + margin > noise else "doesn't hold" if mean + margin < -noise else "within noise"
        )
    yield Evidence(experiment, f"{column.title}: {first} − {second}", text, verdict)


def _comparing(
    experiments: Sequence[str], pairs: list[tuple[str, str]], *columns: Column, margin: float = 0
) -> Callable[[Rows], Iterator[Evidence]]:
    """A claim that each pair's first row is above its second, in these experiments or else in all."""

    def gather(rows: Rows) -> Iterator[Evidence]:
        for experiment, column, pair in product(experiments or rows, columns, pairs):
            yield from compare(rows, experiment, *pair, column, margin)

    return gather


def _best(rows: Rows) -> Iterator[Evidence]:
    for experiment, found in rows.items():
        rivals = [label for label in published(experiment) if label in found and label != "SparseGrow"]
        if rivals and experiment.startswith("table"):
            best = max(rivals, key=lambda label: found[label].mean("aac"))
            yield from compare(rows, experiment, "SparseGrow", best, AAC)
    for pair in product(("SparseGrow", "SparseGrow, literal"), ("SGD", "SGD, slower after task 1")):
        yield from compare(rows, "permuted-resnet", *pair, AAC)


_STRATEGIES = ("table1", "table1-resnet", "table2")
CLAIMS = {
    "Widening forgets less than lateral and in-depth growth": _comparing(
        _STRATEGIES, [("SGD+LayExp", "SGD+LatConn"), ("SGD+LayExp", "SGD+IDGrow")], AT_GROWTH, BWT
    ),
    "On-data init helps": _comparing(["table2"], [(f"{row}+ODInit", row) for row in _EXPANDED[:-1]], AAC),
    "SparseGrow beats the best baseline": _best,
    "Under 10% of the weights keep the accuracy, to within 0.01": _comparing(
        ["figure7"], [("Sparse, 9% kept", "Dense")], AAC, margin=_TOLERATED_LOSS
    ),
    "Exact growth ends higher than random growth (not in the paper)": _comparing(
        _STRATEGIES,
        [(f"{row}, exact", row) for row in ("SGD+LayExp", "SGD+LatConn", "SGD+IDGrow", "SparseGrow")],
        AAC,
    ),
    "Routing, with no stored image, beats replay of 200 (not in the paper)": _comparing(
        [], [("SparseGrow-routed", "ER"), ("SparseGrow-routed", "DER++")], AAC
    ),
}


def overall(evidence: list[Evidence]) -> str:
    verdicts = [item.verdict for item in evidence if not item.verdict.startswith("one seed")]
    counts = {
        verdict: verdicts.count(verdict)
        for verdict in ("holds", "within noise", "doesn't hold")
        if verdict in verdicts
    }
    if len(counts) > 1:
        return "mixed: " + ", ".join(f"{verdict} in {count}" for verdict, count in counts.items())
    return next(iter(counts), "one seed: no verdict" if evidence else "not run")
