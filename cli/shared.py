"""Options and printing that the commands on checkpoints share."""

import re
import shutil
from collections.abc import Callable
from typing import Any

import click


class _Shape(click.ParamType):
    name = "shape"

    def convert(
        self, value: Any, parameter: click.Parameter | None, context: click.Context | None
    ) -> list[int]:
        parts = re.split(r"\s*[,xX×]\s*|\s+", value.strip().strip("()[] ,"))
        if not all(re.fullmatch(r"0*[1-9]\d{0,11}", part, re.ASCII) for part in parts):
            self.fail(f"{value!r} is not a list of sizes such as 1,3,224,224", parameter, context)
        return [int(part) for part in parts]


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    model = click.option(
        "--model",
        metavar="NAME",
        help="The architecture: a torchvision or timm name, or module:factory for your own.",
    )
    shape = click.option(
        "--input-shape",
        "shapes",
        type=_Shape(),
        multiple=True,
        help="The shape of an example input, with the batch: 1,3,32,32. Repeat it for each input.",
    )
    trust = click.option(
        "--trust-remote-code/--no-trust-remote-code",
        default=None,
        help="For a folder with code of its own: run that code, or take transformers' class of that name.",
    )
    return model(shape(trust(command)))


def show(*items: Any) -> None:
    """Strings are printed as they are: no markup, and no line breaks put into a path."""
    from rich.console import Console

    console = Console(width=shutil.get_terminal_size((110, 24)).columns, highlight=False)
    for item in items:
        if isinstance(item, str):
            click.echo(item)
        else:
            console.print(item)
