"""Write a file or a folder whole, or not at all."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from growkit.errors import CheckpointError, logger

PathLike = str | os.PathLike[str]
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLE_SUFFIXES


def find(folder: Path, name: str) -> Path | None:
    """The file of this name, in any letter case."""
    if (folder / name).exists():
        return folder / name
    with suppress(OSError):
        return next((file for file in sorted(folder.iterdir()) if file.name.lower() == name), None)
    return None


@contextmanager
def claimed(path: PathLike, lock_file: Path | None = None) -> Iterator[None]:
    """Refuse at once if another writer on this machine is busy with `path`. A dead one's claim lapses.

    A `lock_file` on a shared disk keeps other machines out too.
    """
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:24]
    # Not beside the output, whose folder may not exist yet, and should gain nothing else.
    lock = FileLock(lock_file or Path(tempfile.gettempdir(), f"growkit-{name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise CheckpointError(
            f"another process is writing {path}; wait for it, or choose another name"
        ) from error
    except OSError as error:
        logger.debug("can't lock %s", path, exc_info=error)
    try:
        yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


@contextmanager
def atomic(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a place to write a file or make a folder, and move that to `path` if the block succeeds.

    If `path` is a link, it stays one, and what it leads to is replaced. A blob in a cache, which is named by
    its contents and has no suffix, is left alone: the link is replaced.
    """
    target = Path(os.path.realpath(path))
    try:
        if target.is_symlink():
            raise CheckpointError(f"can't write {path}: it is a link that leads to itself")
        if target.is_file() and not target.suffix:
            target = Path(path).absolute()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".growkit-", target.parent) as scratch:
            staged = Path(scratch, "unfinished")
            yield staged
            for file in staged.rglob("*") if staged.is_dir() else [staged]:
                _settle(file, like=Path(scratch, "permissions"))
            if not overwrite and target.is_file():
                raise CheckpointError(
                    f"something else has written {path} in the meantime, and it is kept; choose another name"
                )
            staged.replace(target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"can't write {path}: {reason}") from error


def _settle(file: Path, like: Path) -> None:
    """Put the file on the disk, with the permissions of any new file: safetensors makes it private."""
    if file.is_file():
        like.touch()
        file.chmod(like.stat().st_mode)
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
