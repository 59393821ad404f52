"""`growkit export`."""

from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.learn import architecture_option
from growkit.cli.progress import showing_growth
from growkit.recipes.tables import printable


@click.command(cls=Command, example="week2.safetensors -o animals.onnx")
@click.argument("model")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="An .onnx file.")
@architecture_option
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def export(model: str, output: Path, architecture: str | None, force: bool) -> None:
    """Write MODEL, a file that `growkit learn` wrote, as ONNX.

    It takes float32 N×3×S×S RGB values in [0, 1] and gives each class's score. The metadata entry "classes"
    names them.
    """
    from growkit.recipes.learning.export import export

    with showing_growth():
        difference = export(model, output, architecture=architecture, force=force)
    click.echo(f"ONNX Runtime gives the model's scores to within {difference:.0e}.")
    click.echo(f"Wrote {printable(str(output))}")
