"""`growkit run`."""

import os
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from growkit.cli.help import Command
from growkit.cli.progress import progress_lines
from growkit.recipes.errors import ConfigError


@cache
def _flags(config: Any, methods: tuple[str, ...]) -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for name, field in config.model_fields.items():
        key = field.alias or name
        word = key.replace("_", "-")
        # Of an optional setting, the kind that is not None.
        kinds = get_args(field.annotation) or (field.annotation,)
        choices = kinds if get_origin(field.annotation) is Literal else None
        flag = f"--{word}/--no-{word}" if kinds[0] is bool else f"--{word}"
        kind = click.Choice(choices) if choices else kinds[0]
        text = field.description + f" One of {', '.join(methods)}, or file.py:Class." * (name == "method")
        if name != "scenario":
            flags.append(click.Option([key, flag], type=kind, default=None, help=text))
    return flags


class _WithSettings(Command):
    """A command whose flags are the methods' settings. Those import torch, so they are loaded only for it."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        from growkit.recipes.training.configuration import methods
        from growkit.recipes.training.given import method_named

        from growkit.options import unknown

        # A method from the user's own file brings flags, so it is imported before they are read.
        words = [word for argument in args for word in argument.split("=", argument.startswith("--"))]
        for flag, value in pairwise(words):
            if flag == "--method" and method_named(value) not in methods():
                raise click.UsageError(unknown("method", value, methods()), context)
        return super().parse_args(context, args)

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        from growkit.recipes.config.shared import Config
        from growkit.recipes.training.configuration import config_class, methods

        own, names = super().get_params(context), list(config_class().model_fields)
        self.headings[names[len(Config.model_fields)]] = "Settings of some methods"
        return [*own[:-1], *_flags(config_class(), tuple(sorted(methods()))), own[-1]]


def _settings(flags: dict[str, Any], file: Path | None) -> tuple[dict[str, Any], str | None]:
    """Merge the TOML file's settings with the flags, which win. Also returns the file's `out`."""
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
@click.option("--out", "-o", type=Path, help="The run folder.  [default: runs/SCENARIO-METHOD-seedN]")
@click.option("--resume", is_flag=True, help="Continue the run in --out; it needs no other setting.")
@click.option("--seeds", type=click.IntRange(1, 100), help="Run so many seeds, each in a folder of --out.")
def run(scenario: str | None, out: Path | None, resume: bool, seeds: int | None, **flags: Any) -> None:
    """Learn a sequence of tasks, and measure what is kept.

    SCENARIO is permuted-mnist, permuted-fashion-mnist, class-mnist, class-fashion-mnist, class-cifar10,
    split-cifar10, split-cifar100, freshstale, domainnet, folders (your own images), file.py:function
    (which returns a pair of Datasets for each task), or a TOML file of these settings.

    Defaults depend on the scenario, the method and the preset; config.json has them all.
    """
    from growkit.recipes.reporting.results import group_runs
    from growkit.recipes.reporting.tables import as_text
    from growkit.recipes.scenarios.catalog import SCENARIOS
    from growkit.recipes.training.runs import configure, execute

    file = Path(scenario) if scenario and scenario.lower().endswith(".toml") else None
    if not (file or scenario in SCENARIOS or ":" in (scenario or "") or (resume and out and not scenario)):
        raise click.UsageError(
            f"SCENARIO must be a TOML file, file.py:function, or one of {', '.join(SCENARIOS)}"
        )
    settings, written_out = _settings({"scenario": None if file else scenario, **flags}, file)
    first, results, folders = settings.get("seed", 0), [], []
    if type(first) is not int:
        raise ConfigError(f"seed must be a whole number; got {first!r}")
    is_first, out = os.environ.get("RANK", "0") == "0", out or (Path(written_out) if written_out else None)
    for own in [{"seed": first + number} for number in range(seeds)] if seeds else [{}]:
        folder = out / f"seed{own['seed']}" if out and own else out
        if folder is None:
            config = configure(settings | own, None, resume=False)
            folder = Path(f"runs/{config.scenario}-{config.method}-seed{config.seed}")
        config = configure(settings | own, folder, resume) if out or resume else config
        with progress_lines(is_shown=is_first) as progress:
            results.append(execute(config, folder, resume, progress))
        folders.append(str(folder))
    if is_first:
        if copies := results[0].get("copies_dropped"):
            click.echo(f"{copies:,} copies were left out, so that no image is both learned and scored.")
        click.echo(f"{as_text(group_runs(results))}Wrote {', '.join(folders)}")
