"""The plots of the paper's Figures 1 and 3 to 8. Each returns None if the runs have nothing for it."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from growkit.recipes.reporting.results import Result, Row
from growkit.recipes.tables import printable
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Plot = Callable[[Sequence[Row]], Figure | None]
_MOMENTS = {"after": "just grown", "after_warmup": "after warm-up", "after_next_task": "after the next task"}
_FIRST_LAYER_ROWS = 6


def _label(row: Row) -> str:
    return _text(row.label)


def _text(name: str) -> str:
    # A dollar sign would start mathematics, and a leading underscore hides a legend's entry.
    return " " + textwrap.shorten(printable(name), 60, placeholder="…").replace("$", r"\$")


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def _figure(columns: int, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height), layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
        axis.set_axisbelow(True)
    return figure, axes


def _curves(axis: Axes, rows: Sequence[Row], series: Callable[[Result], list[float]], x: str, y: str) -> None:
    for index, row in enumerate(rows):
        values = np.array([series(run) for run in row.runs])
        steps, style = np.arange(1, values.shape[1] + 1), _style(index)
        axis.plot(steps, values.mean(0), label=_label(row), marker="." if len(steps) < 30 else "", **style)
        axis.fill_between(steps, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0)
    axis.set(xlabel=x, ylabel=y)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))


def _with_legend(figure: Figure, axis: Axes) -> Figure:
    handles, labels = axis.get_legend_handles_labels()
    figure.set_figheight(max(figure.get_figheight(), 0.2 * len(labels) + 0.4))
    figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=8)
    return figure


def final_scores(rows: Sequence[Row]) -> Figure:
    figure, axes = _figure(3, 0.9 + 0.24 * len(rows))
    titles = {"aac": "average accuracy", "bwt": "backward transfer", "just_learned": "just-learned accuracy"}
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        means, spreads = [row.mean(key) for row in rows], [row.spread(key) or 0 for row in rows]
        axis.barh(range(len(rows)), means, xerr=spreads, color=[_style(i)["color"] for i in range(len(rows))])
        axis.set_yticks(
            range(len(rows)), [_label(row) if axis is axes[0] else "" for row in rows], fontsize=8
        )
        axis.set(xlabel=title, ylim=(len(rows) - 0.4, -0.6))
    return figure


def accuracy_by_task(rows: Sequence[Row]) -> Figure:
    figure, (axis,) = _figure(1)

    def averages(run: Result) -> list[float]:
        return [float(np.mean(line[: seen + 1])) for seen, line in enumerate(run["accuracy"])]

    _curves(axis, rows, averages, "tasks seen", "average accuracy on them")
    return _with_legend(figure, axis)


def _by_epoch(key: str) -> Callable[[Result], list[float]]:
    # Without warm-ups, so that a task begins at the same place in rows with and without one.
    return lambda run: [epoch[key] for epoch in run["epochs"] if not epoch["warmup"]]


def accuracy_by_epoch(rows: Sequence[Row]) -> Figure:
    figure, (axis,) = _figure(1)
    _curves(axis, rows, _by_epoch("average"), "epoch", "average accuracy on the tasks so far")
    return _with_legend(figure, axis)


def keep_ratio(rows: Sequence[Row]) -> Figure | None:
    if all(epoch["keep_ratio"] == 1 for row in rows for epoch in row.runs[0]["epochs"]):
        return None
    figure, (left, right) = _figure(2)
    _curves(left, rows, _by_epoch("keep_ratio"), "epoch", "share of the weights in use")
    _curves(right, rows, _by_epoch("accuracy"), "epoch", "accuracy on the current task")
    return _with_legend(figure, left)


def first_layer(rows: Sequence[Row]) -> Figure | None:
    """Plot the first layer's weights around growth, for one run of each kind of initialisation."""
    kinds: dict[tuple[str, bool, bool], Row] = {}
    for row in rows:
        growth, config = row.runs[0]["growth"], row.config
        if growth and growth[0]["first_layer"]:
            is_sparse = row.runs[0]["params"] < row.runs[0]["total_params"]
            kinds.setdefault((config["init"], bool(config["warmup_epochs"]), is_sparse), row)
    lines = {
        f"{_label(row)}: {_MOMENTS[moment]}": np.abs(values)
        for row in list(kinds.values())[:_FIRST_LAYER_ROWS]
        for moment, values in row.runs[0]["growth"][0]["first_layer"].items()
    }
    if not lines:
        return None
    figure, (axis,) = _figure(1, 1.1 + 0.25 * len(lines))
    width = min(map(len, lines.values()))
    image = np.ma.masked_equal([values[-width:] for values in lines.values()], 0)
    colours = axis.imshow(
        image, aspect="auto", cmap=matplotlib.colormaps["viridis"].with_extremes(bad="white")
    )
    axis.set_yticks(range(len(lines)), list(lines), fontsize=8)
    axis.grid(False)
    axis.axvline(width - 18.5, color="red")
    axis.set_xlabel("the first layer's last old weights | its last new weights")
    figure.colorbar(colours, label="|weight|; white is 0")
    return figure


def growth_ablation(rows: Sequence[Row]) -> Figure | None:
    """Plot the rows that differ in the number of channels alone, or in the time of growth alone."""
    sweeps = {}
    for key in ("channels", "grow_after"):
        lines: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.config["growth"] == "widen" and row.config[key]:
                lines[repr({**row.config, key: 0, "name": 0, "seed": 0, "data_dir": 0, "device": 0})].append(
                    row
                )
        if varied := [sorted(line, key=lambda r: r.config[key]) for line in lines.values() if len(line) > 1]:
            sweeps[key] = varied
    if not sweeps:
        return None
    figure, axes = _figure(2 * len(sweeps), 3.2)
    panels = [(key, measure) for key in sweeps for measure in ("aac", "bwt")]
    for axis, (key, measure) in zip(axes, panels, strict=True):
        for line in sweeps[key]:
            label = f"{line[0].config['method']}, width {line[0].config['width']}"
            x, y = [row.config[key] for row in line], [row.mean(measure) for row in line]
            axis.errorbar(
                x, y, [row.spread(measure) or 0 for row in line], marker="o", capsize=2, label=label
            )
        axis.set(xlabel="channels added" if key == "channels" else "grown after task", ylabel=measure.upper())
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def evaluation(found: dict[str, Any]) -> Figure:
    """The picture of `growkit evaluate`: the weakest classes, and each score against its accuracy."""
    weakest = sorted((row for row in found["classes"] if row["images"]), key=lambda row: row["accuracy"])[:20]
    figure, (left, right) = _figure(2, 4.5)
    left.barh(range(len(weakest)), [row["accuracy"] for row in weakest])
    left.set_yticks(
        range(len(weakest)), [f"{_text(row['name'])} ({row['images']})" for row in weakest], fontsize=8
    )
    left.axvline(found["balanced_accuracy"], color="C1")
    left.set(xlabel="accuracy of the weakest classes; the line is the mean of all", xlim=(0, 1))
    left.invert_yaxis()
    scores, accuracies, counts = (
        [row[key] for row in found["reliability"]] for key in ("score", "accuracy", "images")
    )
    right.plot((0, 1), (0, 1), color="grey", linewidth=1)
    right.scatter(scores, accuracies, 10 + 600 * np.array(counts) / found["images"], clip_on=False)
    right.set(
        xlabel="score; a dot's area is its images", ylabel="share labelled right", xlim=(0, 1), ylim=(0, 1)
    )
    return figure


PLOTS: dict[Plot, str] = {
    final_scores: "Final scores, with the standard deviation over seeds (as in the paper's Figure 1b)",
    accuracy_by_task: "Average accuracy as tasks are added; bands span the seeds (Figures 1a and 3)",
    accuracy_by_epoch: "Average accuracy after each epoch, on a sample of the test sets (Figures 4 and 5)",
    first_layer: "Weights of the first layer around growth (Figure 6)",
    keep_ratio: "Weights in use, and accuracy on the current task (Figure 7)",
    growth_ablation: "How much to grow, and when (Figure 8)",
}


def png(figure: Figure, software: str | None = None) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is still right in the table.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="png", dpi=100, metadata={"Software": software})
    return file.getvalue()
