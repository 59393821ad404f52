"""Does growth pay? A too-small MLP on MNIST, trained on, against the same network grown with each init."""

import argparse
import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torchvision.datasets import MNIST

import growkit

WIDTH, ADDED, BATCH, SEEDS = 8, 56, 128, 3
STEPS_BEFORE, STEPS_AFTER, EVERY = 3000, 3000, 100
INITS = (None, "zero", "random", "preserve", "split", "gradmax")
Data = tuple[torch.Tensor, torch.Tensor]


@torch.no_grad()
def score(model: nn.Module, test: Data) -> tuple[float, float]:
    logits = model(test[0])
    return nn.functional.cross_entropy(logits, test[1]).item(), (
        logits.argmax(1) == test[1]
    ).float().mean().item()


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, test: Data, steps: int, seed: int
) -> list:
    order, scores = torch.Generator().manual_seed(seed), [score(model, test)]
    for step in range(1, steps + 1):
        chosen = torch.randint(len(data[0]), (BATCH,), generator=order)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data[0][chosen]), data[1][chosen]).backward()
        optimizer.step()
        if step % EVERY == 0:
            scores.append(score(model, test))
    return scores


def one_seed(data: Data, test: Data, seed: int) -> tuple[list, list]:
    """Every run has Adam's default settings and sees the same batches; nothing is tuned."""
    torch.manual_seed(seed)
    small = nn.Sequential(
        nn.Linear(784, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)
    )
    adam = torch.optim.Adam(small.parameters())
    before, after = train(small, adam, data, test, STEPS_BEFORE, seed), []
    for init in INITS:
        model, optimizer = copy.deepcopy((small, adam))
        if init:
            batches = [(data[0][:2048], data[1][:2048])] if init == "gradmax" else None
            options = {"init": init, "seed": seed, "optimizer": optimizer, "batches": batches}
            model = growkit.expand(model, data[0][:BATCH], ADDED, **options)
        after.append(train(model, optimizer, data, test, STEPS_AFTER, seed + SEEDS))
    return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data")
    sets = [MNIST(parser.parse_args().data_dir, part, download=True) for part in (True, False)]
    data, test = ((part.data.flatten(1) / 255, part.targets) for part in sets)
    before, after = map(
        torch.tensor, zip(*(one_seed(data, test, seed) for seed in range(SEEDS)), strict=True)
    )
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="test loss", yscale="log", ylim=(0.08, 0.7))
    axes.plot(torch.arange(0, STEPS_BEFORE + 1, EVERY), before[..., 0].mean(0), color="k")
    steps = STEPS_BEFORE + torch.arange(0, STEPS_AFTER + 1, EVERY)
    print("| init | test loss just after growth | after 200 steps | at the end | final accuracy |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for init, runs in zip(INITS, after.transpose(0, 1), strict=True):
        losses, label = runs[..., 0], init or "not grown"
        style = {None: {"color": "k"}, "zero": {"color": "grey", "linestyle": "--"}}.get(init, {})
        (line,) = axes.plot(steps, losses.mean(0), label=label, **style)
        axes.fill_between(
            steps, losses.amin(0), losses.amax(0), color=line.get_color(), alpha=0.12, linewidth=0
        )
        cells = [losses[:, 0], losses[:, 2], losses[:, -1], runs[:, -1, 1]]
        print(f"| {label} |", " | ".join(f"{cell.mean():.3f} ± {cell.std():.3f}" for cell in cells), "|")
    axes.axvline(STEPS_BEFORE, color="k", linewidth=0.5, linestyle=":")
    axes.set_yticks([0.1, 0.2, 0.3, 0.5], ["0.1", "0.2", "0.3", "0.5"])
    axes.minorticks_off()
    axes.set_title(
        f"MNIST: an MLP of width {WIDTH} grown to {WIDTH + ADDED} (mean and range of {SEEDS} seeds)"
    )
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "growth-pays.png", dpi=110)


if __name__ == "__main__":
    main()
