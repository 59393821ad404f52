"""Search for the stages of `GrowthSchedule` on a Llama of 12 blocks, and compare them with fixed depths.

    python benchmarks/schedule_search.py DATA      # a folder with gutenberg/*.txt

Every run gets the same FLOPs. The schedules and the fixed depths each get nine runs of seed 0, and the
validation loss chooses. Finished runs are kept in results/schedule.jsonl, and not repeated.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import torch
from growth_saving import DECAY, WARM_UP, Runs, saving
from growth_tasks import SIZES, Text

import growkit

TASKS = {"toy": Text(16, 12, 2, 8, length=8), "cpu": Text(32, 12, 16, 900), "gpu": SIZES["gpu"]["text"]}
DEPTHS, RATES, SEEDS = (3, 6, 12), (0.006, 0.003, 0.0015), (0, 1, 2)
# From each share of the steps on, so many of the 12 blocks train.
SCHEDULES = [
    {0: 3, 0.2: 6, 0.55: 12},
    {0: 3, 0.6: 6, 0.85: 12},
    {0: 1, 0.8: 12},
    {0: 1, 0.3: 3, 0.65: 6, 0.85: 12},
    {0: 0, 0.2: 1, 0.4: 3, 0.7: 6, 0.85: 12},
    {0: 1, 0.25: 2, 0.55: 4, 0.8: 8, 0.92: 12},
    {0: 2, 0.5: 4, 0.75: 12},
]


def train(task, budget, seed, rate, depth=None, stages=None):
    """The rate follows the steps, as a user's scheduler does, and knows nothing of the stages."""
    steps = budget * task.steps * task.flops(task.build(task.width, task.depth))
    torch.manual_seed(seed)
    model, schedule = task.build(task.width, depth or task.depth), None
    steps = round(steps / task.flops(model))
    if stages:
        shares = {time: count / task.depth for time, count in stages}
        schedule = growkit.GrowthSchedule(model, task.example(), budget=steps, stages=shares)
        steps = schedule.steps
    optimizer, order, began = task.optimizer(model), torch.Generator().manual_seed(seed), task.clock()
    for step in range(steps):
        if schedule:
            schedule.begin_step(step, optimizer)
        task.step(model, optimizer, rate * min(1, (step + 1) / WARM_UP, (1 - step / steps) / DECAY), order)
    seconds = round(task.clock() - began, 1)
    scores = {split: round(task.score(model, split), 4) for split in ("validation", "test")}
    return {**scores, "steps": steps, "seconds": seconds}


def name_of(arm):
    stages = (f"{count} from {time:.0%}" for time, count in arm.get("stages", ()))
    return ", ".join(stages) or f"{arm['depth']} throughout"


def measure(runs, arm, budget):
    """Print a row of the table, and return the mean test loss."""
    own = [runs.get(budget=budget, seed=seed, **arm) for seed in SEEDS]
    losses, seconds = [run["test"] for run in own], fmean(run["seconds"] for run in own)
    cells = [name_of(arm), f"{budget:g}", arm["rate"], f"{own[0]['steps']:,}", f"{seconds:.0f}"]
    print("|", " | ".join(map(str, cells)), f"| {fmean(losses):.3f} ± {stdev(losses):.3f} |")
    return fmean(losses)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", choices=TASKS, default="cpu")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "schedule.jsonl")
    options = parser.parse_args(arguments)
    task = replace(TASKS[options.size], data=options.data, device=options.device)
    runs = Runs(task, options.results, {"size": options.size}, train)

    def best(arms):
        return min(arms, key=lambda arm: runs.get(budget=1, seed=SEEDS[0], **arm)["validation"])

    grown = best({"stages": [*map(list, stages.items())], "rate": RATES[0]} for stages in SCHEDULES)
    fixed = [best({"depth": depth, "rate": rate} for rate in RATES) for depth in DEPTHS]
    loss = measure(runs, best(grown | {"rate": rate} for rate in RATES), 1)
    for arm in {name_of(arm): arm for arm in (best(fixed), fixed[-1])}.values():
        losses = {1: measure(runs, arm, 1)}
        for budget in (2,) if arm is fixed[-1] else (1.5, 2):
            if min(losses.values()) > loss:
                losses[budget] = measure(runs, arm, budget)
        print(f"The saving against {name_of(arm)}: {saving(loss, losses)}")


if __name__ == "__main__":
    main()
