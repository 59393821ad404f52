"""Write a file or a folder whole, or not at all."""

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from growkit.errors import CheckpointError, logger

PathLike = str | os.PathLike[str]
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_SCRATCH_PREFIX, _SCRATCH_SUFFIX, _LOCK = ".growkit-", ".partial", "lock"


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

    What is replaced passes its permissions on. If `path` is a link, it stays one, and what it leads to is
    replaced. A blob in a cache, which is named by its contents and has no suffix, is left alone: the link is
    replaced.
    """
    target = Path(os.path.realpath(path))
    try:
        if target.is_symlink():
            raise CheckpointError(f"can't write {path}: it is a link that leads to itself")
        if target.is_file() and not target.suffix:
            target = Path(path).absolute()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_in(target.parent) as scratch:
            yield (staged := scratch / "unfinished")
            # safetensors makes its files private. They get the permissions of any new file.
            (usual := scratch / "permissions").touch()
            for file in staged.rglob("*") if staged.is_dir() else [staged]:
                if file == staged or is_safetensors(file):
                    shutil.copymode(usual, file)
                if file.is_file():
                    flush_to_disk(file)
            if not overwrite and target.is_file():
                raise CheckpointError(
                    f"something else has written {path} in the meantime, and it is kept; choose another name"
                )
            if target.exists():
                _copy_permissions(target, staged)
            staged.replace(target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"can't write {path}: {reason}") from error


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, group and access list of `old`. No other group gets the old one's rights."""
    was = old.stat()
    mode = stat.S_IMODE(was.st_mode)
    for user in (-1, was.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, user, was.st_gid)
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))
    new.chmod(mode if new.stat().st_gid == was.st_gid else mode & ~stat.S_IRWXG)


@contextmanager
def as_private_as(*sources: Path) -> Iterator[None]:
    """Inside, new files are closed to the group, or to others, if one of these sources is."""
    mask = before = os.umask(0o077)
    try:
        for mode in (source.stat().st_mode for source in sources):
            mask |= stat.S_IRWXG * (not mode & stat.S_IRGRP) | stat.S_IRWXO * (not mode & stat.S_IROTH)
        os.umask(mask)
        yield
    finally:
        os.umask(before)


@contextmanager
def _scratch_in(parent: Path) -> Iterator[Path]:
    """Make a hidden folder, which is locked while it is in use. Remove those that killed writers left."""
    for left in parent.glob(f"{_SCRATCH_PREFIX}*{_SCRATCH_SUFFIX}"):
        with suppress(OSError, NotImplementedError):
            # A writer that has only just made its folder has not locked it yet.
            is_started = any(file.name != _LOCK for file in left.iterdir())
            if not left.is_symlink() and (is_started or time.time() - left.stat().st_mtime > 60):
                with FileLock(left / _LOCK, timeout=0):
                    shutil.rmtree(left)
    with tempfile.TemporaryDirectory(_SCRATCH_SUFFIX, _SCRATCH_PREFIX, parent) as scratch:
        lock = FileLock(Path(scratch, _LOCK))
        with suppress(OSError, NotImplementedError):  # Where nothing can be locked, nothing is removed.
            lock.acquire()
        try:
            yield Path(scratch)
        finally:
            lock.release()


def check_room(folder: Path, size: int, name: PathLike) -> None:
    """Refuse to write `name`, of this many bytes, if the folder's disk has no room for it."""
    if size > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            f"{name} would take {size / 1e9:,.1f} GB, and the disk has {free / 1e9:.1f} GB; "
            "make room, or choose another disk"
        )


def flush_to_disk(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())
