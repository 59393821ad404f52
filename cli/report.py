"""`growkit report`."""

from pathlib import Path

import click
from growkit.cli.help import Command

# An earlier report as CSV, as HTML, or as Markdown with no text of the user's between its tables.
_REPORT = (
    r"protocol,method,seeds,aac,|<!doctype html>\n.*\n<title>growkit report<"
    r"|## .*\n\n\| Method +\| Seeds .*(\n([#|].*)?)*\Z"
)


@click.command(cls=Command, example="runs --html report.html")
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN_DIR...")
@click.option("--markdown", type=Path, metavar="FILE", help="Write the tables as Markdown.")
@click.option("--csv", type=Path, metavar="FILE", help="Write them as CSV.")
@click.option("--html", type=Path, metavar="FILE", help="Write one page with the tables and plots.")
@click.option("--details", is_flag=True, help="Add accuracy by task and class, routes, and free capacity.")
def report(
    runs: tuple[Path, ...], markdown: Path | None, csv: Path | None, html: Path | None, details: bool
) -> None:
    """Compare runs, with the mean and standard deviation over seeds.

    RUN_DIR is a run folder, a folder of them, or a .jsonl file of `growkit reproduce`.
    """
    from growkit.recipes.config.files import write_text
    from growkit.recipes.outputs import check_replaceable
    from growkit.recipes.reporting import tables
    from growkit.recipes.reporting.html_page import as_html
    from growkit.recipes.reporting.results import group_runs, read_results

    kinds = ((markdown, tables.as_markdown), (csv, tables.as_csv), (html, as_html))
    outputs = [(path, render) for path, render in kinds if path]
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise click.UsageError("--markdown, --csv and --html each need a file of their own")
    for path, _ in outputs:
        if path.suffix in (".json", ".jsonl", ".safetensors"):
            raise click.UsageError(f"{path} is named like a run's own file; choose another ending")
        check_replaceable(path, _REPORT, "a report")
    sections = group_runs(read_results(runs))
    click.echo(tables.as_text(sections, details), nl=False)
    for path, render in outputs:
        write_text(path, render(sections, details))
        click.echo(f"Wrote {path}")
