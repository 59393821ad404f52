"""Show progress on the standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from growkit.progress import Listener, listening

_QUIET_SECONDS = 10


@contextmanager
def progress_lines(after: float = 0, is_shown: bool = True) -> Iterator[Listener]:
    """A bar with the time left in a terminal, and elsewhere a line for each fifth of the work.

    Those lines start `after` so many seconds, which keeps a quick command quiet.
    """
    from rich.console import Console
    from rich.progress import Progress

    console, shown, began = Console(stderr=True, quiet=not is_shown), set(), time.monotonic()
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        line = bar.add_task("Loading", total=None)

        def update(doing: str, done: float, total: int) -> None:
            stage = (doing, 5 * done // max(total, 1))
            if not done:
                bar.reset(line)
            bar.update(line, description=doing, completed=done, total=total if total > 1 else None)
            is_due = is_shown and time.monotonic() - began >= after
            if is_due and not console.is_terminal and total and stage not in shown:
                click.echo(f"{doing}: {done:,.0f} of {total:,}" if total > 1 else doing, err=True)
                shown.add(stage)

        yield update


@contextmanager
def showing_growth() -> Iterator[None]:
    with progress_lines(_QUIET_SECONDS) as update, listening(update):
        yield
