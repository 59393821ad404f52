"""`growkit evaluate`."""

import json
from pathlib import Path
from typing import Any

import click
from growkit.cli.help import Command
from growkit.cli.learn import accuracy_text, architecture_option, balanced_text, device_option
from growkit.cli.progress import progress_lines
from growkit.recipes.tables import printable, table

_PICTURE_MARK = "growkit evaluate"


@click.command(cls=Command, example="week2.safetensors test-photos --json scores.json --picture scores.png")
@click.argument("model")
@click.argument("data", metavar="FOLDER_OR_CSV", type=Path)
@click.option("--json", "json_file", type=Path, metavar="FILE", help="Write the figures to this file.")
@click.option(
    "--picture", type=Path, metavar="FILE", help="Draw the weakest classes and the calibration, as PNG."
)
@architecture_option
@device_option
def evaluate(model: str, data: Path, json_file: Path | None, picture: Path | None, **options: Any) -> None:
    """Score MODEL on labelled images: a folder of class folders, or a CSV with the columns path and label."""
    from growkit.recipes.config.files import write_text
    from growkit.recipes.learning.evaluate import evaluate
    from growkit.recipes.outputs import check_output, check_replaceable

    from growkit.store.files import atomic

    if json_file:
        check_replaceable(json_file, r'{\n  "images": \d+,\n  "accuracy": .*\n  "balanced_', "an evaluation")
    if picture:
        check_output(picture, ".png", None, force=True)
        check_replaceable(picture, rf"(?s).{{,200}}Software\0{_PICTURE_MARK}", "a picture of an evaluation")
    with progress_lines(after=10) as progress:
        found = evaluate(model, data, progress=progress, **options)
    for cause in found["skipped"].values():
        click.echo(f"Skipped: {printable(cause)}", err=True)
    _show(found)
    if json_file:
        # The remarks name the photos, which a file of figures need not give away.
        figures = {key: value for key, value in found.items() if key not in ("skipped", "notes")}
        write_text(json_file, json.dumps(figures, indent=2) + "\n")
    if picture:
        from growkit.recipes.reporting import plots

        with atomic(picture) as file:
            file.write_bytes(plots.png(plots.evaluation(found), _PICTURE_MARK))
    for path in filter(None, (json_file, picture)):
        click.echo(f"Wrote {printable(str(path))}")


def _show(found: dict[str, Any]) -> None:
    rows = [
        [
            row["name"],
            f"{row['images']:,}",
            accuracy_text(row["accuracy"], row["images"]),
            row["taken_for"] or "",
        ]
        for row in found["classes"]
        if row["images"]
    ]
    click.echo(table([["class", "images", "accuracy", "most often taken for"], *rows]))
    if confusions := [[row["name"], row["taken_for"], f"{row['images']:,}"] for row in found["confusions"]]:
        click.echo(table([["commonest mistakes", "taken for", "images"], *confusions]))
    click.echo(
        f"Images: {found['images']:,}. Accuracy: {accuracy_text(found['accuracy'], found['images'], 1)}."
    )
    if found["images"] > 1:
        click.echo(balanced_text(found["balanced_accuracy"], found["interval"], len(rows)))
        click.echo(f"Calibration error: {found['calibration_error']:.3f}.")
    for note in found["notes"]:
        click.echo(f"Note: {printable(note)}.")
