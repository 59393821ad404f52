"""`growkit report`."""

from pathlib import Path

import click
from growkit.cli.help import Command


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
    from growkit.recipes.reporting import tables
    from growkit.recipes.reporting.html_page import as_html
    from growkit.recipes.reporting.results import group_runs, read_results

    for path in (markdown, csv, html):
        if path and path.suffix in (".json", ".jsonl", ".safetensors"):
            raise click.UsageError(f"{path} is named like a run's own file; choose another ending")
    sections = group_runs(read_results(runs))
    click.echo(tables.as_text(sections, details), nl=False)
    for path, render in ((markdown, tables.as_markdown), (csv, tables.as_csv), (html, as_html)):
        if path:
            write_text(path, render(sections, details))
            click.echo(f"Wrote {path}")
