"""`growkit run`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from growkit.cli.help import Command
from growkit.recipes.errors import ConfigError


@cache
def _flags(config: Any, methods: tuple[str, ...]) -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for name, field in config.model_fields.items():
        spellings = [spelling.replace("_", "-") for spelling in (name, field.alias) if spelling]
        # Of an optional setting, the kind that is not None.
        kinds = get_args(field.annotation) or (field.annotation,)
        choices = methods if name == "method" else kinds if get_origin(field.annotation) is Literal else None
        words = [f"--{word}/--no-{word}" if kinds[0] is bool else f"--{word}" for word in spellings]
        kind = click.Choice(choices) if choices else kinds[0]
        if name != "scenario":
            flags.append(click.Option([name, *words], type=kind, default=None, help=field.description))
    return flags


class _WithSettings(Command):
    """The methods declare flags and import torch, so they are loaded only once this command is chosen."""

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        from growkit.recipes.config.shared import Config
        from growkit.recipes.training.configuration import config_class, methods

        own, names = super().get_params(context), list(config_class().model_fields)
        self.headings[names[len(Config.model_fields)]] = "Settings of some methods"
        return [*own[:-1], *_flags(config_class(), tuple(sorted(methods()))), own[-1]]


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


def _settings(flags: dict[str, Any], file: Path | None) -> tuple[dict[str, Any], str | None]:
    """Those of the file under those of the flags, and the file's `out`."""
    from growkit.recipes.config.files import read_toml

    given = {key: value for key, value in flags.items() if value is not None}
    settings = read_toml(file) if file else {}
    if not isinstance(out := settings.pop("out", None), str | None):
        raise ConfigError(f"out must be text; got {out!r}")
    for key, other in (("alpha", "density"), ("density", "alpha")):
        if key in given:
            settings.pop(other, None)
    return {key: value for key, value in settings.items() if key not in given} | given, out


@click.command(
    cls=_WithSettings,
    example="permuted-mnist --method sparsegrow-routed --tasks 4",
    headings={
        "data_dir": "Data",
        "epochs": "Training",
        "growth": "Growth",
        "batchnorm": "Scoring",
        "device": "The machine",
    },
)
@click.argument("scenario", required=False, metavar="SCENARIO")
@click.option("--config", "file", type=Path, help="A TOML file of these settings; flags override it.")
@click.option("--out", "-o", type=Path, help="The run folder.  [default: runs/SCENARIO-METHOD-seedN]")
@click.option("--resume", is_flag=True, help="Continue the run in --out; it needs no other setting.")
def run(scenario: str | None, file: Path | None, out: Path | None, resume: bool, **flags: Any) -> None:
    """Learn a sequence of tasks, and measure what is kept.

    SCENARIO is permuted-mnist, permuted-fashion-mnist, class-mnist, class-fashion-mnist, class-cifar10,
    split-cifar10, split-cifar100, freshstale, domainnet, folders (your own images), or a TOML file. Defaults
    depend on the scenario, the method and the model; the run folder's config.json has them all.
    """
    from growkit.cli.shared import show
    from growkit.recipes.reporting.results import group_runs
    from growkit.recipes.reporting.tables import terminal_table
    from growkit.recipes.scenarios.catalog import SCENARIOS
    from growkit.recipes.training.configuration import resolve
    from growkit.recipes.training.runs import configure, execute

    if scenario and scenario.lower().endswith(".toml") and file is None:
        file, scenario = Path(scenario), None
    if scenario not in SCENARIOS and (scenario or not (file or (resume and out))):
        raise click.UsageError(f"SCENARIO must be a TOML file or one of {', '.join(SCENARIOS)}")
    settings, written_out = _settings({"scenario": scenario, **flags}, file)
    folder = Path(
        out or written_out or "runs/{scenario}-{method}-seed{seed}".format(**resolve(settings).stored())
    )
    config = configure(settings, folder, resume)
    is_first = os.environ.get("RANK", "0") == "0"
    with progress_bar(is_first) as progress:
        result = execute(config, folder, resume, progress)
    if is_first:
        show(terminal_table(group_runs([result])[0]), f"Wrote {folder}")
