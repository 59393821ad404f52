"""`growkit export`."""

from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.learn import architecture_option, unknown_option
from growkit.cli.progress import showing_growth
from growkit.recipes.tables import printable


@click.command(cls=Command, example="week2.safetensors -o animals.onnx")
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="An .onnx or .safetensors file."
)
@unknown_option
@architecture_option
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def export(model: str, output: Path, unknown: float | None, architecture: str | None, force: bool) -> None:
    """Write MODEL, a file of `growkit learn`, for use only: without its statistics and held-out images.

    The ONNX file takes float32 N×3×S×S RGB values in [0, 1] and gives each class's score. The metadata entry
    "classes" names them. With --unknown it has a second output, "known".
    """
    from growkit.recipes.learning.export import export

    with showing_growth():
        difference = export(model, output, unknown=unknown, architecture=architecture, force=force)
    if output.suffix == ".onnx":
        click.echo(f"ONNX Runtime gives the model's scores to within {difference:.0e}.")
    click.echo(f"Wrote {printable(str(output))}")
