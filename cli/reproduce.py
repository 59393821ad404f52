"""`growkit reproduce`."""

import math
import sys
from functools import partial
from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.progress import progress_lines
from growkit.recipes.errors import DataError
from growkit.recipes.paper.experiments import SIZES, experiments


@click.command(cls=Command, example="cpu --only class-mnist-resnet")
@click.argument("size", type=click.Choice(SIZES))
@click.option("--data-dir", type=Path, help="Holds MNIST, and perhaps CIFAR-10, FreshStale and DomainNet.")
@click.option("--out", "-o", type=Path, help="For the runs and results.  [default: runs/SIZE]")
@click.option("--only", multiple=True, metavar="KEY", help="Run this experiment alone; may be repeated.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:1 and so on.")
@click.option("--list", "only_list", is_flag=True, help="Name the experiments, and run nothing.")
@click.option("--page-only", is_flag=True, help="Run nothing; write OUT/results.md from OUT/results.")
def reproduce(
    size: str,
    data_dir: Path | None,
    out: Path | None,
    only: tuple[str, ...],
    device: str,
    only_list: bool,
    page_only: bool,
) -> None:
    """Run the SparseGrow paper's tables and ablations, and write a page that judges its claims.

    SIZE is `cpu` (an MLP and a narrow ResNet-18) or `paper` (the full ResNet-18, for a GPU). Stop it at any
    time: the same command goes on from the last epoch. An experiment whose data is missing is passed over.
    """
    known = {experiment.key: experiment for experiment in experiments(size)}
    if unknown := [key for key in only if key not in known]:
        raise click.UsageError(f"no experiment {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = [known[key] for key in only or known]
    if only_list:
        for item in chosen:
            click.echo(f"{item.key}: {item.title}; {len(item.rows)} rows, {len(item.seeds)} seed(s)")
        return
    folder = out or Path("runs", size)
    if not page_only:
        from growkit.recipes.paper.reproduction import Reproduction

        skipped = []
        with progress_lines(after=math.inf) as progress:
            # The progress bar has replaced `sys.stderr` by now, and keeps lines above itself.
            say = partial(print, file=sys.stderr, flush=True)
            reproduction = Reproduction(folder, {"data_dir": data_dir, "device": device}, progress, say)
            for experiment in chosen:
                try:
                    reproduction.run(experiment)
                except DataError as error:
                    skipped.append(error)
                    say(f"{experiment.key} is passed over: {error}")
        if len(skipped) == len(chosen):
            raise skipped[0]
    from growkit.recipes.paper.results_page import write_results_page

    click.echo(f"Wrote {write_results_page(folder, size)}")
