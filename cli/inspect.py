"""`growkit inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from growkit.cli.help import Command
from growkit.cli.progress import showing_growth
from growkit.cli.shared import show, source_options


@click.command(cls=Command, example="model.safetensors --picture groups.png")
@click.argument("source")
@source_options
@click.option("--json", "as_json", is_flag=True, help="Print every group and its tensor axes as JSON.")
@click.option(
    "--picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the channel graph into this .png, .svg or .pdf file.",
)
def inspect(
    source: str, as_json: bool, picture: Path | None, shapes: list[list[int]], **options: Any
) -> None:
    """List the groups of channels in SOURCE: their widths, their granularity, and what is held and why."""
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("must end in .png, .svg or .pdf", param_hint="--picture")

    from growkit.errors import some
    from growkit.pipeline.analysis import analyze
    from growkit.pipeline.history import History, history_of
    from growkit.reporting.tables import group_tables
    from growkit.sources.opening import open_source

    with showing_growth():
        opened = open_source(source, input_shapes=shapes, may_guess=True, **options)
        graph = analyze(opened.model, opened.example)
    history = history_of(opened.model) or History()
    name = str(history.architecture or type(opened.model).__name__)
    parameters = sum(parameter.numel() for parameter in opened.model.parameters())
    if picture:
        from growkit.reporting.picture import draw

        draw(graph, name, picture)
    if as_json:
        facts = {
            "model": name,
            "parameters": parameters,
            "growths": len(history.plans),
            "notes": opened.notes,
        }
        show(
            json.dumps(
                {
                    **facts,
                    "groups": [asdict(g) | {"granularity": g.granularity} for g in graph.groups],
                    "unused": graph.unused,
                },
                indent=1,
            )
        )
        return
    free = sum(not group.held for group in graph.groups)
    grown = f", grown {len(history.plans)} time(s)" if history.plans else ""
    show(f"{name}: {parameters:,} parameters{grown}; {free} of {len(graph.groups)} groups can grow")
    show(*group_tables(graph.groups), *(f"Note: {note}" for note in opened.notes))
    if graph.unused:
        show(f"Note: no path reaches these, so they keep their size: {some(graph.unused)}")
    if picture:
        show(f"Wrote {picture}")
