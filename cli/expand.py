"""`growkit expand`."""

import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from growkit.cli.help import Command
from growkit.cli.progress import showing_growth
from growkit.cli.shared import show, source_options

from growkit.errors import RequestError


class _WithSteps(Command):
    """The kinds of growth declare flags and import torch, so they load only once this command is chosen."""

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        from growkit.cli.step_flags import step_flags

        source, *own = super().get_params(context)
        if __name__ not in context.meta:
            context.meta[__name__] = step_flags()
        self.headings |= {str(flags[0].name): title for title, flags in context.meta[__name__].items()}
        return [source, *(flag for flags in context.meta[__name__].values() for flag in flags), *own]


@click.command(
    cls=_WithSteps,
    example="distilbert/distilgpt2 --blocks 2 --channels 64 -o bigger",
    headings={"dtype": "The source", "output": "The result"},
)
@click.argument("source")
@click.option(
    "--dtype",
    type=click.Choice(("float32", "float16", "bfloat16", "float64"), case_sensitive=False),
    help="Convert the weights first. By default they stay.",
)
@click.option(
    "--device", default="cpu", help="Where to grow and verify: cpu (the default), cuda, cuda:1 or auto."
)
@source_options
@click.option(
    "--drop-unused", is_flag=True, help="Leave out the weights that the model's class has no place for."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A .safetensors file, a new folder, or a training checkpoint.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option(
    "--dry-run", is_flag=True, help="Plan, verify and report, with the resulting size; write nothing."
)
@click.pass_context
def expand(context: click.Context, source: str, output: Path | None, dry_run: bool, **options: Any) -> None:
    """Grow the model in SOURCE: a checkpoint file, a model folder or a hub id.

    The flags make one growth together. Without -o the result is written beside the input, with "-grown" in
    its name.
    """
    from rich.filesize import decimal

    from growkit.api.checkpoint import expand_source
    from growkit.steps._flags import kinds_in_order, steps_from

    job = {
        key: options.pop(key)
        for key in ("model", "shapes", "dtype", "device", "force", "trust_remote_code", "drop_unused")
    }
    given = {
        k: v for k, v in options.items() if context.get_parameter_source(k) is not ParameterSource.DEFAULT
    }
    flags = {flag.name: flag.opts[-1] for flag in context.command.get_params(context)}
    amounts = [name for kind in kinds_in_order() for name in kind.amounts]
    if given.get("strategy", "widen") == "widen" and given.keys().isdisjoint(amounts):
        raise click.UsageError(f"say how much to grow: {', '.join(flags[name] for name in amounts)}")
    try:
        steps = steps_from(**given)
    except RequestError as error:
        problem, *rest = str(error).partition(";")
        problem = re.sub(r"\w+", lambda word: flags[word[0]] if word[0] in given else word[0], problem)
        raise click.UsageError("".join([problem, *rest])) from error
    with showing_growth():
        result = expand_source(source, steps, output, dry_run=dry_run, **job)
    show(result.report)
    if dry_run:
        show(f"Dry run: {result.path} was not written. Its weights would take {decimal(result.size)}.")
    else:
        show(f"Wrote {result.path}", f"Load it with {result.loader}")
