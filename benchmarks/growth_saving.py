"""Does growth save compute? Every arm gets the same FLOPs, the small model's training included.

    python benchmarks/growth_saving.py DATA --task text --size cpu

DATA has gutenberg/ and cifar10/. Each arm tries its settings on seed 0, and the validation loss picks
one. The saving is the budget at which training from scratch has the arm's test loss, over the arm's budget.
Finished runs are kept in results/growth.jsonl, and not repeated.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from growth_arms import ARMS
from growth_tasks import SIZES
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results" / "growth.jsonl"
# Steps of warm-up for each new optimizer, and the share of the FLOPs over which the rate falls to zero.
WARM_UP, DECAY = 100, 0.3
POINTS = 20


def trials(task, arm, count):
    """Training from scratch always tries every rate."""
    if arm in ("scratch", "half"):
        return [{"rate": rate} for rate in task.rates][: None if arm == "scratch" else count]
    usual, other = (0.35, 0.2) if arm == "schedule" else (0.15, 0.3)
    rates = [{"rate": rate, "early": usual} for rate in task.rates[:3]]
    return [*rates, {"rate": task.rates[0], "early": other}][:count]


def train(task, arm, budget, seed, rate, early=None):
    torch.manual_seed(seed)
    total = budget * task.steps * task.flops(task.build(task.width, task.depth))
    order, spent, curve, ages = torch.Generator().manual_seed(seed), 0.0, [], {}
    began = task.clock()
    for model, optimizer, cost in ARMS[arm](task, total, early):
        ages[optimizer] = ages.get(optimizer, 0) + 1
        share = min(1, ages[optimizer] / WARM_UP, max(1 - spent / total, 0) / DECAY)
        task.step(model, optimizer, rate * share, order)
        if (spent := spent + cost) >= (len(curve) + 1) / POINTS * total - cost / 2:
            curve.append([round(budget * spent / total, 3), round(task.score(model, "validation", 128), 4)])
    seconds = round(task.clock() - began, 1)
    scores = {split: round(task.score(model, split), 4) for split in ("validation", "test")}
    return {**scores, "steps": sum(ages.values()), "flops": spent, "seconds": seconds, "curve": curve}


class Runs:
    """The runs of a task, each made once and kept in a file."""

    def __init__(self, task, file, label, train=train):
        self.task, self.file, self.label, self.train = task, file, label, train

    def get(self, **settings):
        key = {**self.label, **settings}
        stored = map(json.loads, self.file.read_text().splitlines()) if self.file.exists() else ()
        if not (run := next((run for run in stored if run["key"] == key), None)):
            run = {"key": key, **self.train(self.task, **settings)}
            with self.file.open("a") as file:
                file.write(json.dumps(run) + "\n")
            print(key, run["validation"], flush=True)
        return run

    def best(self, arm, count):
        def loss(trial):
            return np.nan_to_num(self.get(arm=arm, budget=1, seed=0, **trial)["validation"], nan=np.inf)

        return min(trials(self.task, arm, count), key=loss)


def saving(loss, scratch):
    """Interpolated in the logarithm of the budget. `scratch` maps budgets, the arms' first, to losses."""
    budgets, losses = np.array(list(scratch)) / next(iter(scratch)), np.array(list(scratch.values()))
    if not (np.diff(losses) < 0).all():
        return "none: more training does not help"
    if not losses[-1] <= loss <= losses[0]:
        return "below 1" if loss > losses[0] else f"above {budgets[-1]:g}"
    return f"{np.exp(np.interp(-loss, -losses, np.log(budgets))):.2f}"


def report(rows, picture):
    """`rows` maps an arm and a budget to its runs, one for each seed."""
    means = {key: fmean(run["test"] for run in runs) for key, runs in rows.items()}
    scratch = {budget: loss for (arm, budget), loss in means.items() if arm == "scratch"}
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="FLOPs, in budgets", ylabel="validation loss")
    print("| arm | budget | rate | steps | seconds | test loss | saving |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for (arm, budget), runs in rows.items():
        seconds, loss = fmean(run["seconds"] for run in runs), means[arm, budget]
        saved = "" if arm == "scratch" else saving(loss, scratch)
        spread = f" ± {np.std([run['test'] for run in runs], ddof=1):.3f}" if len(runs) > 1 else ""
        cells = [f"{budget:g}", runs[0]["key"]["rate"], f"{runs[0]['steps']:,}", f"{seconds:.0f}"]
        print(f"| {arm}", *cells, f"{loss:.3f}{spread}", f"{saved} |", sep=" | ")
        curve = np.mean([run["curve"] for run in runs], 0)[1:]
        axes.plot(*curve.T, "--" if arm == "scratch" else "-", label=f"{arm}, budget {budget:g}")
    axes.legend(frameon=False, ncols=2, fontsize="small")
    if picture:
        figure.savefig(picture, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--task", choices=("text", "images"), default="text")
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--trials", type=int, choices=(1, 2, 3, 4), default=4)
    parser.add_argument("--rates", type=float, nargs="+", help="to try, in place of the task's")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--compute", type=float, default=1, help="the arms' budget; they are tuned at 1")
    parser.add_argument("--longer", type=float, nargs="+", default=[1.5, 2], help="more for scratch")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args(arguments)
    task = replace(SIZES[options.size][options.task], data=options.data, device=options.device)
    task.rates = options.rates or task.rates
    runs, rows = Runs(task, options.results, {"task": options.task, "size": options.size}), {}
    for arm in dict.fromkeys(["scratch", *options.arms]):
        settings = runs.best(arm, options.trials)
        for factor in [1, *options.longer * (arm == "scratch")]:
            budget, seeds = factor * options.compute, range(options.seeds)
            rows[arm, budget] = [runs.get(arm=arm, budget=budget, seed=seed, **settings) for seed in seeds]
    report(rows, options.picture)


if __name__ == "__main__":
    main()
