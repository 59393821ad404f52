"""Name and check the place where a grown model is written."""

import os
import re
from pathlib import Path

from growkit.errors import CheckpointError
from growkit.sources import saving
from growkit.sources.locating import files_of
from growkit.store.files import is_pickle


def default_output(name: str, is_folder: bool) -> Path:
    """Name an output next to the file or folder that the user named; for a hub id, in the working folder."""
    given = Path(os.path.abspath(name)) if Path(name).name in ("", "..") else Path(name)
    stem = given.name if given.is_dir() else re.split(r"(?i)\.safetensors", given.name)[0]
    if not given.exists():
        given, stem = Path(given.name), stem.partition("@")[0]
    elif given.is_file() and stem == given.name:
        stem = given.stem
    return given.with_name(f"{stem}-grown{'' if is_folder else '.safetensors'}")


def check_output(output: Path, source: Path, force: bool) -> None:
    try:
        exists = output.exists()
    except OSError as error:
        raise CheckpointError(f"can't write {output}: {error.strerror}") from error
    if exists and any(map(output.samefile, _inputs(source))):
        raise CheckpointError(
            f"{output} is the input, which growkit never writes over; choose another name with -o"
        )
    if not (is_pickle(output) and is_pickle(source) and not output.is_dir()):
        saving.check_target(output)
    if output.is_file() and not force:
        raise CheckpointError(f"{output} exists; pass --force to replace it, or choose another name with -o")


def _inputs(source: Path) -> list[Path]:
    """The source, and the files beside a model's config that are read with it."""
    is_in_folder = source.is_file() and (source.parent / "config.json").is_file()
    others = [*files_of(source), *source.parent.glob("adapter_*")] if is_in_folder else []
    return [path for path in (source, *others) if path.exists()]
