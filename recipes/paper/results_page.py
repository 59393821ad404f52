"""The results pages, written from the result files of `growkit reproduce` and from nothing else."""

import re
from collections.abc import Iterator
from pathlib import Path

from growkit.recipes.config.files import write_text
from growkit.recipes.errors import RunError
from growkit.recipes.outputs import check_replaceable
from growkit.recipes.paper.claims import CLAIMS, Rows, overall, published
from growkit.recipes.paper.experiments import Experiment, experiments
from growkit.recipes.reporting import plots
from growkit.recipes.reporting.results import Row, read_file, rows_of
from growkit.recipes.reporting.tables import cells
from growkit.recipes.tables import markdown_text, table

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

| you have | use |
| --- | --- |
| photos, and a pretrained model | `growkit learn` |
| tasks that bring new classes, or whose inputs differ | `sparsegrow-routed` |
| the same, and need one plain network | `sparsegrow-projected` |
| permission to keep old samples | `der++`, or `joint` if you can keep them all |
| the paper's method to compare with | `sparsegrow --literal` |

The claims of the SparseGrow paper, *Overcoming Growth-Induced Forgetting with Sparsity in Task-Agnostic
Continual Learning*, judged by growkit's runs. `growkit reproduce {size}` wrote this page from the files in
`results/`; [how the runs are made and read](reproducing.md).
"""


def _claims(rows: Rows) -> tuple[str, str]:
    """The table of verdicts, and the page of the comparisons behind them."""
    evidence = {claim: list(gather(rows)) for claim, gather in CLAIMS.items()}
    verdicts = [["Claim", "Verdict"], *([claim, overall(found)] for claim, found in evidence.items())]
    header = ["Experiment", "Comparison", "Difference", "Verdict"]
    parts = [
        f"## {claim}\n\n{table([header, *found], markdown=True)}"
        for claim, found in evidence.items()
        if found
    ]
    return table(verdicts, markdown=True), "\n".join(["# Evidence for the claims\n", *parts])


def _table(experiment: Experiment, rows: list[Row]) -> str:
    header, *lines = cells(rows)
    if figures := published(experiment.key):
        header.append("Paper: AAC, BWT")
        for line, row in zip(lines, rows, strict=True):
            line.append("{:.3f}, {:.3f}".format(*figures[row.label]) if row.label in figures else "")
    return table([header, *lines], markdown=True)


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


def _page(experiment: Experiment, rows: list[Row], folder: Path) -> Iterator[str]:
    words = (
        f"--{'no-' * (value is False)}{key.replace('_', '-')}" + f" {value}" * (type(value) is not bool)
        for key, value in experiment.protocol.items()
        if key != "scenario"
    )
    is_tuned = all(row["method"] in experiment.trials for row in experiment.rows.values())
    kind = "tuned" if is_tuned else "otherwise default settings"
    yield f"# {experiment.title}\n"
    yield f"`growkit run {experiment.protocol['scenario']} {' '.join(words)}`, {kind}.\n"
    yield _table(experiment, rows)
    yield from (f"{note}\n" for note in _notes(experiment, rows))
    for plot in _PLOTS.get(experiment.key, ()):
        if figure := plot(rows):
            name = f"images/recipes-{experiment.key}-{plot.__name__.replace('_', '-')}.png"
            with atomic(folder / name) as file:
                file.write_bytes(plots.png(figure))
            yield f"![{plots.PLOTS[plot]}](../{name})\n"


def write_results_page(folder: Path, size: str) -> Path:
    files = {item.key: folder / "results" / f"{item.key}.jsonl" for item in experiments(size)}
    found = {key: rows for key, file in files.items() if file.exists() and (rows := rows_of(read_file(file)))}
    if not found:
        raise RunError(f"{folder / 'results'} has no result files of the {size} experiments")
    titles = {
        folder / "results.md": r"Results\n(.*\n){1,10}.*Growth-Induced",
        folder / "results/claims.md": "Evidence",
    }
    titles |= {files[item.key].with_suffix(".md"): re.escape(item.title) for item in experiments(size)}
    for page, title in titles.items():
        check_replaceable(page, f"# {title}", "a page of growkit reproduce")
    verdicts, evidence = _claims({key: {row.label: row for row in rows} for key, rows in found.items()})
    write_text(folder / "results" / "claims.md", evidence)
    lines = []
    for item in experiments(size):
        if rows := found.get(item.key, []):
            write_text(files[item.key].with_suffix(".md"), "\n".join(_page(item, rows, folder)))
            best = max(rows, key=lambda row: (row.config["method"] != "joint", row.mean("aac")))
            figure = f"{markdown_text(best.label)}, {best.mean('aac'):.3f}"
            lines.append(f"- [{item.title}](results/{item.key}.md): {figure}\n")
    lines += [f"- {item.title}: not run\n" for item in experiments(size) if item.key not in found]
    claims = f"## Claims\n\n{verdicts}\n[The comparisons behind each verdict](results/claims.md).\n"
    index = "## Experiments\n\nEach with its best row by final average accuracy, joint training aside.\n"
    write_text(
        folder / "results.md", "\n".join([_INTRODUCTION.format(size=size), claims, index, "".join(lines)])
    )
    return folder / "results.md"
