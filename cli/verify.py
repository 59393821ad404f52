"""`growkit verify`."""

from typing import Any

import click
from growkit.cli.help import Command
from growkit.cli.progress import showing_growth
from growkit.cli.shared import show, source_options


@click.command(cls=Command, example="model.safetensors model-grown.safetensors")
@click.argument("old")
@click.argument("new")
@source_options
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest difference to accept, relative to the output's scale. By default it fits the rounding.",
)
def verify(old: str, new: str, tolerance: float | None, **options: Any) -> None:
    """Check that the model in NEW computes what the model in OLD does. Exits with 1 if it does not."""
    from growkit.api.compare import compare_sources

    with showing_growth():
        result = compare_sources(old, new, **options)
    if tolerance is not None:
        result.tolerance, result.unrounded = tolerance, None
    show(f"Parameters: {result.parameters[0]:,} -> {result.parameters[1]:,}")
    show(
        f"Output difference: {result.difference:.1e} of the output's scale (tolerance {result.tolerance:.0e})"
    )
    if result.unrounded:
        show("Not explained by rounding to 16 bits: {:.1e} (tolerance {:.1e})".format(*result.unrounded))
    if result.others:
        raise click.ClickException(f"the two models differ in {' and in '.join(result.others)}")
    if not result.passes():
        raise click.ClickException("the two models do not compute the same function")
    show(
        "The two models compute the same function" + (", up to 16-bit rounding." if result.unrounded else ".")
    )
