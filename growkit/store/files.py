"""Write a file or a folder whole, or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from growkit.errors import CheckpointError

PathLike = str | os.PathLike[str]
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a place to write a file or make a folder, and move that to `path` if the block succeeds."""
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".growkit-", target.parent) as scratch:
            staged = Path(scratch, "unfinished")
            yield staged
            for file in staged.rglob("*") if staged.is_dir() else [staged]:
                _settle(file, like=Path(scratch, "permissions"))
            staged.replace(target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"can't write {target}: {reason}") from error


def _settle(file: Path, like: Path) -> None:
    """Put the file on the disk, with the permissions of any new file: safetensors makes it private."""
    if file.is_file():
        like.touch()
        file.chmod(like.stat().st_mode)
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
