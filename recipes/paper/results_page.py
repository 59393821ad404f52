"""The results page, written from the result files of `growkit reproduce` and from nothing else."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from growkit.recipes.config.files import write_text
from growkit.recipes.errors import RunError
from growkit.recipes.paper.claims import CLAIMS, Rows, overall, published
from growkit.recipes.paper.experiments import Experiment, experiments
from growkit.recipes.reporting import plots
from growkit.recipes.reporting.results import Row, read_file, rows_of
from growkit.recipes.reporting.tables import cells, markdown_table, markdown_text

from growkit.store.files import atomic

_PLOTS: dict[str, list[plots.Plot]] = {
    "permuted-12": [plots.accuracy_by_task],
    "permuted-50": [plots.accuracy_by_task],
    "table1": [plots.accuracy_by_task],
    "table2": [plots.final_scores, plots.accuracy_by_task, plots.first_layer],
    "table3-freshstale": [plots.accuracy_by_epoch],
    "table3-domainnet": [plots.accuracy_by_epoch],
    "table4-mnist": [plots.accuracy_by_epoch],
    "figure7": [plots.keep_ratio],
    "figure8": [plots.growth_ablation],
}
_INTRODUCTION = """# Results

growkit's runs beside the figures of *Overcoming Growth-Induced Forgetting with Sparsity in Task-Agnostic
Continual Learning*, the SparseGrow paper. This page is generated from the files in `results/`:

```
growkit reproduce {size} --data-dir DATA --out runs/{size}    # run, or go on; writes runs/{size}/results.md
growkit reproduce {size} --page-only --out FOLDER         # write FOLDER/results.md from FOLDER/results
```

## Protocol

The paper trains a ResNet-18 of 11.2 million parameters on whole data sets and reports one seed. It does
not give its optimizer; the same authors' earlier code uses 20 epochs a task at a rate of 0.001, and tests
with BatchNorm in training mode. Each table below states its own protocol as flags of `growkit run`. Where
that has another model or less data, compare the order of the rows with the paper's, and not their values.

- Figures are means over seeds ± their standard deviation. [The measures](continual-learning.md#measures)
  are defined in the guide. "At growth" and "After warm-up" are changes in the earlier tasks' accuracy.
- In a tuned table every method had as many trials (four, or two on Split CIFAR-10) on a tenth of the training
  set, held out, with a seed of its own. The best AAC was taken, and serves all rows of that method. Tables
  that say "default settings" had no such equal budget, so the tuned ones are the fair comparison.
- `--literal` switches off [our changes](sparsegrow.md) to the paper's method.
- LayExp adds two channels to each hidden layer, LatConn a twin beside each layer, IDGrow a layer after each.
  They start at random, as in the paper, unless marked exact. ODInit is the warm-up after growth.
- SparseGrow has a target density here in place of α. SparseGrow-routed picks one sparse network for each
  image, so it is not the paper's whole-model inference; "Router alone" classifies by its statistics only.
  Where two tasks share a class, an image of it may rightly go to either.

## Claims

A difference is the mean over seeds ± its standard error, paired by seed. It counts once it is beyond two
standard errors and 0.005. With three seeds that is a rough test.
"""


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 108, break_on_hyphens=False, break_long_words=False) + "\n"


def _claims(rows: Rows) -> Iterator[str]:
    evidence = {claim: list(gather(rows)) for claim, gather in CLAIMS.items()}
    yield markdown_table(
        [["Claim", "Verdict"], *([claim, overall(found)] for claim, found in evidence.items())]
    )
    for claim, found in evidence.items():
        if found:
            yield f"### {claim}\n"
            yield markdown_table([["Experiment", "Comparison", "Difference", "Verdict"], *found])


def _table(experiment: Experiment, rows: list[Row]) -> str:
    header, *lines = cells(rows)
    if figures := published(experiment.key):
        header.append("Paper: AAC, BWT")
        for line, row in zip(lines, rows, strict=True):
            line.append("{:.3f}, {:.3f}".format(*figures[row.label]) if row.label in figures else "")
    return markdown_table([header, *lines])


def _router_note(row: Row) -> str:
    def mean(key: str) -> float:
        return row.mean(lambda run: run["router"][key])

    return (
        f"{markdown_text(row.label)}: {row.mean('total_params'):,.0f} parameters in all after "
        f"{row.mean(lambda run: len(run['growth'])):.0f} growths, {mean('per_task_numbers'):,.0f} numbers in "
        f"per-task biases and norms and {mean('numbers'):,.0f} in the router, which picks an image's "
        f"own task {mean('task_accuracy'):.1%} of the time."
    )


def _notes(experiment: Experiment, rows: list[Row]) -> Iterator[str]:
    chosen = {
        row.config["method"]: ", ".join(
            f"{key} {row.config[key]}" for key in row.runs[0]["tuning"][0]["settings"]
        )
        for row in rows
        if row.runs[0].get("tuning")
    }
    if chosen:
        yield "Tuning chose: " + "; ".join(f"{method} {values}" for method, values in chosen.items()) + "."
    for row in rows:
        if "router" in row.runs[0] and not experiment.key.startswith("table"):
            yield _router_note(row)
    if experiment.note:
        yield experiment.note
    if missing := [label for label in experiment.rows if label not in {row.label for row in rows}]:
        yield f"No result, as not run or diverged: {'; '.join(missing)}."


def _section(experiment: Experiment, rows: list[Row], folder: Path) -> Iterator[str]:
    protocol = dict(experiment.protocol)
    flags = [protocol.pop("scenario")]
    for key, value in protocol.items():
        flags.append(
            f"--{'no-' * (value is False)}{key.replace('_', '-')}" + f" {value}" * (type(value) is not bool)
        )
    is_tuned = all(row["method"] in experiment.trials for row in experiment.rows.values())
    kind = "tuned" if is_tuned else "otherwise default settings"
    yield f"## {experiment.title}\n"
    yield _paragraph(f"Experiment `{experiment.key}`: `{' '.join(flags)}`, {kind}.")
    yield _table(experiment, rows)
    yield from map(_paragraph, _notes(experiment, rows))
    for plot in _PLOTS.get(experiment.key, ()):
        if figure := plot(rows):
            name = f"images/recipes-{experiment.key}-{plot.__name__.replace('_', '-')}.png"
            with atomic(folder / name) as file:
                file.write_bytes(plots.png(figure))
            yield f"![{plots.PLOTS[plot]}]({name})\n"


def write_results_page(folder: Path, size: str) -> Path:
    files = {item.key: folder / "results" / f"{item.key}.jsonl" for item in experiments(size)}
    found = {key: rows for key, file in files.items() if file.exists() and (rows := rows_of(read_file(file)))}
    if not found:
        raise RunError(f"{folder / 'results'} has no result files of the {size} experiments")
    parts = [_INTRODUCTION.format(size=size)]
    parts += _claims({key: {row.label: row for row in rows} for key, rows in found.items()})
    for experiment in experiments(size):
        parts += _section(experiment, found[experiment.key], folder) if experiment.key in found else ()
    if absent := [f"- `{item.key}`: {item.title}\n" for item in experiments(size) if item.key not in found]:
        parts += ["## Not run\n", "".join(absent)]
    write_text(folder / "results.md", "\n".join(parts))
    return folder / "results.md"
