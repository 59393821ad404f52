"""Check where a command is to write, before it does the work."""

import os
import tempfile
from pathlib import Path

from growkit.recipes.images.files import is_image

from growkit.errors import CheckpointError


def check_output(out: Path, suffix: str, source: object, force: bool) -> None:
    if out.suffix != suffix:
        raise CheckpointError(f"end the output's name in {suffix}, not {out.name!r}")
    try:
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
    except OSError as error:
        raise CheckpointError(f"can't write {out}: {error.strerror}") from error


def check_table(out: Path, inputs: list[str | Path]) -> None:
    """An earlier table is replaced, but no input: `--csv *.jpg` would take the first photo for its file."""
    if not os.path.isfile(out):
        check_output(out, out.suffix, None, force=True)
    elif (
        is_image(out)
        or out.suffix in (".safetensors", ".onnx")
        or any(map(out.samefile, filter(os.path.exists, inputs)))
    ):
        raise CheckpointError(f"{out} is a model or an image, and would be written over; name a .csv file")
