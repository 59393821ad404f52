"""`growkit run`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from growkit.recipes.config import SCENARIOS, Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.run_folder import RunFolder
from growkit.recipes.settings import FIELDS, read_toml, resolve


def _setting_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, field in reversed([item for item in FIELDS.items() if item[0] != "scenario"]):
        about, flag = field.metadata, f"--{name.replace('_', '-')}"
        if about["kind"] is bool:
            option = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=about["help"])
        else:
            kind = click.Choice(about["choices"]) if about["choices"] else about["kind"]
            option = click.option(flag, type=kind, help=about["help"])
        command = option(command)
    return command


@contextmanager
def progress_bar(is_shown: bool = True, by_task: bool = True) -> Iterator[Callable[[str, float, int], None]]:
    """A bar with the time left in a terminal, and elsewhere a line for each task."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    is_live, last = is_shown and console.is_terminal, ""
    with Progress(
        *columns, console=console, transient=True, disable=not is_live, speed_estimate_period=120
    ) as bar:
        line = bar.add_task("loading", total=None)

        def update(doing: str, done: float, total: int) -> None:
            nonlocal last
            if is_live:
                bar.update(line, description=doing, completed=done, total=total)
            elif is_shown and by_task and doing != last and doing.endswith(("train", "grow")):
                click.echo(doing, err=True)
            last = doing

        try:
            yield update
        except KeyboardInterrupt:
            if is_shown:
                click.echo("\nStopped. Every finished epoch is saved.", err=True)
            raise


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def _configure(given: dict[str, Any], file: Path | None, out: Path | None) -> tuple[Config, Path]:
    settings = read_toml(file) if file else {}
    written_out = settings.pop("out", None)
    if written_out is not None and not isinstance(written_out, str):
        raise ConfigError(f"out must be text; got {written_out!r}")
    for key, other in (("alpha", "density"), ("density", "alpha")):
        if key in given:
            settings.pop(other, None)
    config = resolve({**settings, **given})
    return config, out or Path(written_out or f"runs/{config.scenario}-{config.method}-seed{config.seed}")


@click.command()
@click.argument("scenario", required=False, metavar="SCENARIO")
@click.option("--config", "file", type=Path, help="A TOML file of these settings; flags override it.")
@click.option("--out", "-o", type=Path, help="The run folder.  [default: runs/SCENARIO-METHOD-seedN]")
@click.option("--resume", is_flag=True, help="Continue the run in --out; it needs no other setting.")
@_setting_options
def run(scenario: str | None, file: Path | None, out: Path | None, resume: bool, **flags: Any) -> None:
    """Learn a sequence of tasks, and measure what is kept.

    SCENARIO is permuted-mnist, permuted-fashion-mnist, class-mnist, class-fashion-mnist, class-cifar10,
    freshstale, domainnet, folders (your own images), or a TOML file. Defaults depend on the scenario and
    the method; the run folder's config.json has them all.
    """
    if scenario and scenario.lower().endswith(".toml") and file is None:
        file, scenario = Path(scenario), None
    if resume and out and not (scenario or file):
        config, folder = replace(RunFolder(out).stored()[0], **_given(flags)), out
    elif scenario in SCENARIOS or (file and not scenario):
        config, folder = _configure(_given({"scenario": scenario, **flags}), file, out)
    else:
        raise click.UsageError(f"SCENARIO must be a TOML file or one of {', '.join(SCENARIOS)}")

    from growkit.cli.shared import show
    from growkit.recipes.results import group_runs
    from growkit.recipes.runs import execute
    from growkit.recipes.tables import terminal_table

    is_first = os.environ.get("RANK", "0") == "0"
    with progress_bar(is_first) as progress:
        result = execute(config, folder, resume, progress)
    if is_first:
        show(terminal_table(group_runs([result])[0]), f"Wrote {folder}")
