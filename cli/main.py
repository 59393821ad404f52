"""The `growkit` command. Commands import torch only when they run, so that --help is instant."""

import atexit
import gc
import signal
import sys
from typing import Any

import click
from growkit.cli.classes import classes
from growkit.cli.evaluate import evaluate
from growkit.cli.expand import expand
from growkit.cli.export import export
from growkit.cli.inspect import inspect
from growkit.cli.learn import learn
from growkit.cli.predict import predict
from growkit.cli.report import report
from growkit.cli.reproduce import reproduce
from growkit.cli.run import run
from growkit.cli.verify import verify

from growkit.errors import GrowkitError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except GrowkitError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="growkit")
def growkit() -> None:
    """Grow a trained PyTorch model: same class, same function, new parts that learn."""


for _command in (expand, inspect, verify, learn, predict, evaluate, classes, export, run, report, reproduce):
    growkit.add_command(_command)


def main() -> None:
    # Leaving by an exception lets unfinished files be removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Full collections pass over all that torch and transformers import, which is a fifth of a short run.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    growkit(prog_name="growkit")
