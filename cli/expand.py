"""`growkit expand`."""

import csv
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
from growkit.cli.help import Command
from growkit.cli.progress import showing_growth
from growkit.cli.shared import show, source_options

from growkit.options import DTYPES, INITS, STRATEGIES


class _Strategy(click.Choice):
    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        """A program may have defined kinds of growth besides those in growkit's own files."""
        if value not in self.choices and "growkit.steps" in sys.modules:
            return click.Choice(sys.modules["growkit.steps"].KINDS, case_sensitive=False).convert(
                value, parameter, context
            )
        return super().convert(value, parameter, context)


class _Count(click.ParamType):
    name = "count"

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> int:
        """A comma may only separate thousands: 1,5B would be 1.5 billion to some and 15 to others."""
        form = r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,20}(?:\.\d{1,9})?(?:e\d{1,2})?) ?([kmbgt]?)"
        if not (match := re.fullmatch(form, str(value).strip().lower(), re.ASCII)):
            self.fail(f"{value!r} is not a number such as 200M, 1.5B or 3,000,000", parameter, context)
        power = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}[match[2]]
        return int(Decimal(re.sub("[,_]", "", match[1])).scaleb(power))


def _labels(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """As a line of CSV, so that a name in double quotes may have a comma."""
    return [name.strip() for row in csv.reader(values, skipinitialspace=True) for name in row or [""]]


@click.command(
    cls=Command,
    example="distilbert/distilgpt2 --blocks 2 --channels 64 -o bigger",
    headings={"channels": "How much", "strategy": "How", "model": "The source", "output": "The result"},
)
@click.argument("source")
@click.option("-n", "--channels", type=click.IntRange(min=1), help="Channels to add to each hidden group.")
@click.option("--ratio", type=float, help="Instead of --channels: the new width over the old, such as 1.5.")
@click.option("--parameters", type=_Count(), help="Instead of either: the total to widen to, such as 200M.")
@click.option("--blocks", type=click.IntRange(min=1), help="Blocks to add, before any widening.")
@click.option(
    "--where",
    metavar="PLACE",
    multiple=True,
    help="For new blocks: even (the default), end, stages, or the name of a block to follow.",
)
@click.option(
    "--multiple-of", type=click.IntRange(min=1), default=1, help="Round new widths up to a multiple."
)
@click.option("--outputs", type=click.IntRange(min=0), default=0, help="Output classes or channels to add.")
@click.option("--labels", metavar="A,B", multiple=True, callback=_labels, help="Named classes to add.")
@click.option("--inputs", type=click.IntRange(min=0), default=0, help="Input channels to add.")
@click.option(
    "--strategy",
    type=_Strategy(STRATEGIES, case_sensitive=False),
    default="widen",
    show_default=True,
    help="lateral puts a twin beside each layer, and depth a new layer after each.",
)
@click.option(
    "--init",
    # gradmax needs batches of data, which only the Python API takes.
    type=click.Choice([init for init in INITS if init != "gradmax"], case_sensitive=False),
    default="preserve",
    show_default=True,
    help="How new weights start. random, and copy (for blocks), change the function; zero never learns.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds the new weights."
)
@click.option("--only", metavar="PATTERN", multiple=True, help="Grow only what these layers write.")
@click.option("--skip", metavar="PATTERN", multiple=True, help="Keep the shape of these layers.")
@click.option(
    "--native/--no-native",
    default=True,
    help="Grow a transformers model only as its config can state (the default), or freely.",
)
@click.option("--strict", is_flag=True, help="Refuse if a group fails verification, instead of holding it.")
@click.option(
    "--dtype",
    type=click.Choice(DTYPES, case_sensitive=False),
    help="Convert the weights first. By default they stay.",
)
@source_options
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A .safetensors file, a new folder, or a training checkpoint.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option("--dry-run", is_flag=True, help="Plan, verify and report, and write nothing.")
def expand(source: str, output: Path | None, dry_run: bool, **options: Any) -> None:
    """Grow the model in SOURCE: a checkpoint file, a model folder or a hub id.

    Without -o the result is written beside the input, with "-grown" in its name.
    """
    if (
        len(widths := [f"--{key}" for key in ("channels", "ratio", "parameters") if options[key] is not None])
        > 1
    ):
        raise click.UsageError(f"give {widths[0]} or {widths[1]}, not both")
    if options["strategy"] == "widen" and not any(
        options[k]
        for k in ("channels", "ratio", "parameters", "blocks", "where", "outputs", "labels", "inputs")
    ):
        raise click.UsageError(
            "say how much to grow: --channels, --ratio, --parameters, --blocks, --outputs, --labels "
            "or --inputs"
        )

    from growkit.api.checkpoint import expand_source
    from growkit.plan.request import Request

    job = {key: options.pop(key) for key in ("model", "shapes", "dtype", "force")}
    with showing_growth():
        result = expand_source(source, Request(**options), output, dry_run=dry_run, **job)
    show(result.report)
    if dry_run:
        show(f"Dry run: {result.path} was not written.")
    else:
        show(f"Wrote {result.path}", f"Load it with {result.loader}")
