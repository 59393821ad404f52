"""`growkit learn`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from growkit.cli.help import Command
from growkit.cli.progress import progress_lines
from growkit.recipes.learning.variants import DEFAULT_METHOD, METHODS
from growkit.recipes.tables import printable, table

if TYPE_CHECKING:
    from growkit.recipes.learning.report import ClassReport, LessonReport

_HEADER = ("class", "new images", "all images", "held out", "accuracy", "most often taken for")
architecture_option = click.option(
    "--architecture",
    metavar="NAME",
    help="For a file that does not name its model: a torchvision or timm name, or module:factory.",
)
device_option = click.option(
    "--device", default="auto", show_default=True, help="cpu, cuda, cuda:1 and so on."
)


@click.command(cls=Command, example="week2 --model week1.safetensors -o week2.safetensors")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--model",
    required=True,
    metavar="SOURCE",
    help="A pretrained model: a hub id, file, folder, name or module:factory. Or an earlier output.",
)
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A .safetensors file.")
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    help=f"Fixed by the first lesson.  [default: {DEFAULT_METHOD}]",
)
@click.option(
    "--image-size", type=click.IntRange(min=1), help="Fixed by the first lesson.  [default: the model's own]"
)
@architecture_option
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds the new channels."
)
@device_option
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def learn(folder: Path, model: str, output: Path, **options: Any) -> None:
    """Learn the classes in FOLDER, which has a folder of images for each.

    An earlier output keeps its classes, and needs none of its images. After a stop, the same command goes on.
    """
    from growkit.recipes.learning.learn import learn

    with progress_lines() as progress:
        report = learn(folder, model, output, progress=progress, **options)
    for cause in report.skipped.values():
        click.echo(f"Skipped: {printable(cause)}", err=True)
    click.echo(table([_HEADER, *map(_row, report.classes)]))
    for line in (*_summary(report), *(f"Note: {note}." for note in report.notes), f"Wrote {output}"):
        click.echo(printable(line))


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _row(row: "ClassReport") -> list[str]:
    counts = (f"{count:,}" for count in (row.images, row.total_images, row.held_out))
    return [row.name, *counts, _percent(row.accuracy), row.taken_for or ""]


def _summary(report: "LessonReport") -> Iterator[str]:
    yield f"Lesson {report.lesson}, method {report.method}. Classes so far: {len(report.classes):,}."
    if report.held_out:
        yield f"This folder: {report.accuracy:.1%} of {report.held_out:,} held-out images are labelled right."
    if report.earlier_held_out:
        yield (
            f"Earlier lessons: {report.earlier_accuracy:.1%} of {report.earlier_held_out:,} held-out images, "
            f"scored from their stored features; before this lesson, {report.earlier_accuracy_before:.1%}."
        )
    elif report.lesson > 1:
        yield "Earlier lessons held no image out, so their accuracy is not known."
    if report.skipped:
        yield f"Unreadable images skipped: {len(report.skipped):,}."
