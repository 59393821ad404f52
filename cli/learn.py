"""`growkit learn`."""

from collections.abc import Iterator, Sequence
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
unknown_option = click.option(
    "--unknown",
    type=float,
    metavar="RATE",
    help="Turn strange images away, and about this share of known ones, such as 0.1.",
)


@click.command(cls=Command, example="week2 --model week1.safetensors -o week2.safetensors")
@click.argument("folder", metavar="FOLDER_OR_CSV", type=click.Path(path_type=Path))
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
    """Learn from a folder with a folder of images for each class, or a CSV with the columns path and label.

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


def accuracy_text(share: float | None, images: int, digits: int = 0) -> str:
    """Format an accuracy: as a count for a few images, of which a percentage would claim too much."""
    if share is None:
        return "-"
    return f"{round(share * images)} of {images}" if images < 5 else f"{share:.{digits}%}"


def balanced_text(share: float, interval: Sequence[float], classes: int) -> str:
    return (
        f"Balanced accuracy, the mean of {classes:,} classes: {share:.1%} "
        f"(95% interval {interval[0]:.0%} to {interval[1]:.0%})."
    )


def _row(row: "ClassReport") -> list[str]:
    counts = (f"{count:,}" for count in (row.images, row.total_images, row.held_out))
    return [row.name, *counts, accuracy_text(row.accuracy, row.held_out), row.taken_for or ""]


def _summary(report: "LessonReport") -> Iterator[str]:
    yield f"Lesson {report.lesson}, method {report.method}. Classes so far: {len(report.classes):,}."
    if report.balanced_accuracy is not None and report.interval and len(report.classes) > 1:
        yield balanced_text(
            report.balanced_accuracy, report.interval, sum(row.held_out > 0 for row in report.classes)
        )
    if count := report.held_out:
        yield f"This lesson's held-out images ({count:,}): {accuracy_text(report.accuracy, count, 1)} right."
    if count := report.earlier_held_out:
        now, before = (
            accuracy_text(share, count, 1)
            for share in (report.earlier_accuracy, report.earlier_accuracy_before)
        )
        yield f"Earlier lessons' held-out images ({count:,}): {now} right; before this lesson, {before}."
    elif report.lesson > 1:
        yield "Earlier lessons held no image out, so their accuracy is not known."
    if report.skipped:
        yield f"Unreadable images skipped: {len(report.skipped):,}."
