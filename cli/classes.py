"""`growkit classes`."""

from pathlib import Path

import click
from growkit.cli.help import Command
from growkit.cli.learn import architecture_option
from growkit.recipes.tables import printable, table


@click.command(cls=Command, example="week2.safetensors --rename vixen=fox --remove owl -o tidy.safetensors")
@click.argument("model")
@click.option(
    "--rename", multiple=True, metavar="OLD=NEW", help="A name in use merges the two; may be repeated."
)
@click.option("--remove", multiple=True, metavar="NAME", help="Remove this class; may be repeated.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="A .safetensors file, for the edited model."
)
@architecture_option
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def classes(
    model: str,
    rename: tuple[str, ...],
    remove: tuple[str, ...],
    output: Path | None,
    architecture: str | None,
    force: bool,
) -> None:
    """List the classes of MODEL, or rename, merge and remove them. No image is needed."""
    from growkit.recipes.learning.editing import class_sizes, edit_classes

    if bool(rename or remove) != bool(output):
        raise click.UsageError("--rename and --remove go with -o, since MODEL is never written over")
    sizes = class_sizes(model, architecture)
    if output:
        pairs = [_pair(text, list(sizes)) for text in rename]
        if len(dict(pairs)) < len(set(pairs)):
            raise click.UsageError("--rename gives one class two names")
        sizes = {
            **edit_classes(
                model, output, rename=dict(pairs), remove=remove, architecture=architecture, force=force
            )
        }
    rows = ([name, "" if count is None else f"{count:,}"] for name, count in sizes.items())
    click.echo(table([["class", "images"], *rows]), nl=False)
    if remove:
        click.echo(
            "A removed class's mean, held-out features and hashes are gone. Its share in the covariance of "
            "all classes stays, as do any channels that it trained."
        )
    if output:
        click.echo(f"Wrote {printable(str(output))}")


def _pair(text: str, names: list[str]) -> tuple[str, str]:
    """A name may have = in it, so the text is cut after the longest class that it starts with."""
    if "=" not in text:
        raise click.UsageError(f"--rename takes OLD=NEW, not {text!r}")
    old = max(
        (name for name in names if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0]
    )
    return old, text[len(old) + 1 :]
