"""`growkit predict`."""

from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.learn import architecture_option, device_option, unknown_option
from growkit.cli.progress import progress_lines
from growkit.recipes.tables import csv_table, printable, table


@click.command(cls=Command, example="week2.safetensors new-photos --top 3 --csv labels.csv")
@click.argument("model")
@click.argument(
    "paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--csv", type=click.Path(path_type=Path), help="Write path,label,score to this file; - prints it."
)
@click.option(
    "--top", type=click.IntRange(min=1), default=1, show_default=True, help="Labels for each image."
)
@unknown_option
@architecture_option
@device_option
def predict(
    model: str,
    paths: tuple[Path, ...],
    csv: Path | None,
    top: int,
    unknown: float | None,
    architecture: str | None,
    device: str,
) -> None:
    """Label images with MODEL, a file that `growkit learn` wrote. Folders are searched in depth.

    With --unknown, an image of no known class gets an empty label.
    """
    from growkit.recipes.config.files import write_text
    from growkit.recipes.learning.predict import Prediction, find_images, predictions
    from growkit.recipes.learning.scorer import open_scorer
    from growkit.recipes.outputs import check_replaceable

    files, is_file, skipped = find_images(paths), csv not in (None, Path("-")), dict[str, str]()
    if csv and is_file:
        check_replaceable(csv, "path,label,score\r\n", "a table of predictions")
    scorer = open_scorer(model, architecture, unknown)
    if not scorer.calibrated:
        click.echo("Note: this model's scores are not calibrated.", err=True)
    with progress_lines(after=10) as progress:
        found = predictions(scorer, files, top, device, skipped, progress)
    for cause in skipped.values():
        click.echo(f"Skipped: {printable(cause)}", err=True)
    digits = ".6g" if csv else ".3f"
    rows = [Prediction._fields, *((row.path, row.label, f"{row.score:{digits}}") for row in found)]
    if csv and is_file:
        write_text(csv, csv_table(rows))
        click.echo(f"Wrote {printable(str(csv))}")
    else:
        click.echo(csv_table(rows) if csv else table(rows), nl=False, color=True)
