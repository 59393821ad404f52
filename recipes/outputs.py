"""Check where a command is to write, before it does the work."""

import os
import re
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from growkit.errors import CheckpointError, refusing
from growkit.store.files import as_private_as


def check_output(out: Path, suffix: str, source: object, force: bool) -> None:
    """Refuse an output that can't be written, that is the input, or that exists without `force`."""
    if out.suffix != suffix:
        raise CheckpointError(f"end the output's name in {suffix}, not {out.name!r}")
    with refusing(CheckpointError, f"can't write {out}"):
        if out.is_dir():
            raise CheckpointError(f"{out} is a folder; name a file")
        if out.exists() and isinstance(source, str | os.PathLike) and os.path.exists(source):
            inside = Path(source).is_dir() and out.parent.samefile(source)
            if inside or out.samefile(source):
                raise CheckpointError(
                    f"{out} is the input, which growkit never writes over; choose another name"
                )
        if out.exists() and not force:
            raise CheckpointError(f"{out} exists; pass --force to replace it, or choose another name")
        tempfile.TemporaryFile(
            dir=next(folder for folder in out.absolute().parents if folder.exists())
        ).close()


def as_private_as_model(model: object) -> AbstractContextManager[None]:
    """Inside, a new file is no more open to others than the model's file, whose contents it takes over."""
    is_file = isinstance(model, str | os.PathLike) and os.path.isfile(model)
    return as_private_as(*[Path(str(model))] * is_file)


def check_replaceable(out: Path, own: str, what: str) -> None:
    """Refuse unless `out` is new, empty, or matches `own`: the pattern of what the command writes there."""
    check_output(out, out.suffix, None, force=True)
    with refusing(CheckpointError, f"can't write {out}"):
        if out.is_file() and out.stat().st_size:
            with out.open("rb") as file:
                start = file.read(2**20).decode(errors="replace")
            if not re.match(own, start):
                raise CheckpointError(
                    f"{out} exists and is not {what}, and would be written over; choose another name"
                )
