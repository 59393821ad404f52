"""`growkit predict`."""

import sys
from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.learn import architecture_option, device_option, printable
from growkit.cli.progress import progress_lines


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
@architecture_option
@device_option
def predict(
    model: str, paths: tuple[Path, ...], csv: Path | None, top: int, architecture: str | None, device: str
) -> None:
    """Label images with MODEL, a file that `growkit learn` wrote. Folders are searched in depth."""
    from growkit.recipes.learning.outputs import check_table
    from growkit.recipes.learning.predict import find_files, predictions, write_csv
    from growkit.recipes.learning.scorer import open_scorer
    from rich.cells import cell_len

    from growkit.store.files import atomic

    files, is_file = find_files(paths), csv not in (None, Path("-"))
    if csv and is_file:
        check_table(csv, [model, *files])
    scorer = open_scorer(model, architecture)
    if not scorer.calibrated:
        click.echo("Note: this model's scores are not calibrated.", err=True)

    def skip(cause: str) -> None:
        click.echo(f"Skipped: {printable(cause)}", err=True)

    if csv and is_file:
        with (
            progress_lines() as progress,
            atomic(csv) as staged,
            staged.open("w", encoding="utf-8", newline="") as file,
        ):
            write_csv(predictions(scorer, files, top, device, skip, progress), file)
        click.echo(f"Wrote {printable(str(csv))}")
    elif csv:
        write_csv(predictions(scorer, files, top, device, skip), sys.stdout)
    else:
        # Rows are printed as they come, so the columns are as wide as they could need to be.
        widths = [
            max(cell_len(printable(name)) for name in ["label", *names]) for names in (files, scorer.classes)
        ]

        def line(path: str, label: str, score: str) -> str:
            cells = zip(map(printable, (path, label)), widths, strict=True)
            return "".join(cell + " " * (width + 2 - cell_len(cell)) for cell, width in cells) + score

        for number, row in enumerate(predictions(scorer, files, top, device, skip)):
            if not number:
                click.echo(line(*row._fields))
            click.echo(line(row.path, row.label, f"{row.score:.3f}"))
