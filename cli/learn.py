"""`growkit learn`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from growkit.cli.help import Command
from growkit.cli.progress import progress_lines
from growkit.cli.shared import show
from growkit.recipes.learning.variants import DEFAULT_METHOD, METHODS

if TYPE_CHECKING:
    from growkit.recipes.learning.report import LessonReport

architecture_option = click.option(
    "--architecture",
    metavar="NAME",
    help="For a file that does not name its model: a torchvision or timm name, or module:factory.",
)
device_option = click.option(
    "--device", default="auto", show_default=True, help="cpu, cuda, cuda:1 and so on."
)


def printable(text: str) -> str:
    """Names come from the file system, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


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
    show(_table(report), *_summary(report), *(f"Note: {printable(note)}." for note in report.notes))
    show(f"Wrote {printable(str(output))}")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _table(report: "LessonReport") -> Any:
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(name, justify="right") for name in ("new images", "all images", "held out", "accuracy"))
    names = Column("class", overflow="fold"), Column("most often taken for", overflow="fold")
    table = Table(names[0], *numbers, names[1], box=None, pad_edge=False)
    for row in report.classes:
        cells = (f"{row.images:,}", f"{row.total_images:,}", str(row.held_out), _percent(row.accuracy))
        table.add_row(Text(printable(row.name)), *cells, Text(printable(row.taken_for or "")))
    return table


def _summary(report: "LessonReport") -> Iterator[str]:
    yield f"\nLesson {report.lesson}, method {report.method}. Classes so far: {len(report.classes):,}."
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
