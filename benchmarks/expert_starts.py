"""Continue one byte-level Llama as it is and with each start of experts, for the same FLOPs.

    python benchmarks/expert_starts.py DATA      # a folder with gutenberg/*.txt

Runs that are in the results file already are not repeated.
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from growth_tasks import SIZES

import growkit

ARMS = {
    "dense": None,
    "copies": {},
    "slices": {"slices": 2},
    "redrawn": {"init": "redraw"},
    # growkit's layer gives each copy a router row of its own, which a stock class can't have with slices.
    "slices, own layer": {"slices": 2, "native": False},
}
EXPERTS, TOP_K, BALANCE, WARMUP = 8, 2, 0.01, 100


def loss_of(model, inputs, targets):
    is_stock = hasattr(model.config, "router_aux_loss_coef")
    output = model(inputs, **{"output_router_logits": True} if is_stock else {})
    loss = F.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    if is_stock:
        return loss + BALANCE * output.aux_loss
    # transformers' loss is top-k for an even spread, and growkit's is one.
    has_experts = any("router" in name for name, _ in model.named_parameters())
    return loss + BALANCE * TOP_K * growkit.balancing_loss(model) if has_experts else loss


def train(task, model, optimizer, rates, seed):
    generator = torch.Generator().manual_seed(seed)
    for rate in rates:
        task.step(model, optimizer, rate, generator, loss_of)


def trained_dense(task, file):
    """The model and its optimizer after the task's steps at a constant rate."""
    torch.manual_seed(0)
    model = task.build(task.width, task.depth)
    optimizer = task.optimizer(model)
    if not file.exists():
        train(
            task, model, optimizer, [task.rates[0] * min(1, (n + 1) / WARMUP) for n in range(task.steps)], 0
        )
        torch.save([model.state_dict(), optimizer.state_dict()], file)
    for part, state in zip((model, optimizer), torch.load(file), strict=True):
        part.load_state_dict(state)
    return model, optimizer


def continued(task, dense, arm, seed, budget):
    """`budget` is in steps of the dense model. The rate stays for half of them, and then falls to zero."""
    model, optimizer = copy.deepcopy(dense)
    flops = dense_flops = task.flops(copy.deepcopy(model))
    if ARMS[arm] is not None:
        step, before = growkit.Experts(EXPERTS, top_k=TOP_K, seed=seed, **ARMS[arm]), model.num_parameters()
        with warnings.catch_warnings(action="ignore"):
            model = growkit.grow(model, task.example(), step, optimizer=optimizer)
        # A weight takes six FLOPs for each token: two forward and four backward.
        flops += 6 * (growkit.report(model).active_parameters - before) * task.batch * task.length
    start, steps, clock = (
        task.score(model, "validation", 256),
        round(budget * dense_flops / flops),
        time.process_time(),
    )
    train(task, model, optimizer, [task.rates[0] * min(1, 2 - 2 * n / steps) for n in range(steps)], seed + 1)
    row = {
        "arm": arm,
        "seed": seed,
        "steps": steps,
        "seconds": round(time.process_time() - clock),
        "start": start,
    }
    row |= {split: task.score(model, split) for split in ("validation", "test")}
    if hasattr(model.config, "router_aux_loss_coef"):
        logits = model(task.splits["validation"][0][:64], output_router_logits=True).router_logits
        counts = torch.stack(
            [each.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS) for each in logits]
        )
        row["experts_in_use"] = (counts > 0.01 * len(logits[0])).float().mean().item()
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--budget", type=int, default=450, help="in steps of the dense model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "experts.jsonl")
    parser.add_argument("--dense", type=Path, help="keeps the trained dense model between calls")
    options = parser.parse_args()
    task = replace(SIZES[options.size]["text"], data=options.data)
    key = {"size": options.size, "budget": options.budget}
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = [row for row in map(json.loads, lines) if row.items() >= key.items()]
    runs = [(arm, seed) for seed in range(options.seeds) for arm in options.arms]
    if missing := [run for run in runs if run not in [(row["arm"], row["seed"]) for row in rows]]:
        with tempfile.TemporaryDirectory() as scratch:
            dense = trained_dense(task, options.dense or Path(scratch) / "dense.pt")
    for arm, seed in missing:
        rows.append(key | continued(task, dense, arm, seed, options.budget))
        with options.results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    for arm in options.arms:
        own = [row for row in rows if row["arm"] == arm]
        means = {name: statistics.mean(row[name] for row in own) for name in ("start", "validation", "test")}
        spread = statistics.stdev(row["test"] for row in own) if len(own) > 1 else 0
        print(
            f"{arm:18} {own[0]['steps']:5} steps",
            *(f"{k} {v:.4f}" for k, v in means.items()),
            f"± {spread:.4f}",
        )


if __name__ == "__main__":
    main()
