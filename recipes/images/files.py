"""Find image files in a user's folders."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from growkit.recipes.checksums import key_of
from growkit.recipes.errors import DataError
from growkit.recipes.tables import as_text

# Formats that Pillow may lack are listed too: a photo that can't be read is reported, and not passed over.
_SUFFIX_2 = r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[gp]m|png|tiff?|webp)"
_SUFFIX = rf"{_SUFFIX_2}|\.(apng|dib|hif|j2[ck]|jfi|jif|jp[2efx]|jxl|mpo|p[bfn]m|pcx|pjp(eg)?|qoi|tga)"
# What network drives and operating systems keep in any folder: thumbnails, deleted files, older versions.
_SYSTEM_FOLDERS = {
    "#recycle", "#snapshot", "$recycle.bin", "@eadir", "@recently-snapshot", "@recycle", "@sharebin", "@tmp",
    "__pycache__", "lost+found", "system volume information", "~snapshot",
}  # fmt: skip
TEST_FOLDERS = ("test", "val", "valid", "validation")
_as_version_2 = ContextVar("growkit_lists_as_version_2", default=False)
lists_as_version_2 = _as_version_2.get


@contextmanager
def listing_as(version: int) -> Iterator[None]:
    """Find the files that a run of this format version found, so that a stored run keeps its data."""
    token = _as_version_2.set(version <= 2)
    try:
        yield
    finally:
        _as_version_2.reset(token)


def entries(folder: Path) -> list[Path]:
    """List a folder in natural order, without hidden files, system folders and links to a parent."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from error
    if not lists_as_version_2():
        found = [path for path in found if path.name.lower() not in _SYSTEM_FOLDERS and not _leads_up(path)]
    return sorted(found, key=lambda path: natural(path.name))


def _leads_up(path: Path) -> bool:
    if not path.is_symlink():
        return False
    target = os.path.realpath(path)
    return any(Path(os.path.realpath(parent)).is_relative_to(target) for parent in path.absolute().parents)


def natural(name: str) -> tuple[list[str], str]:
    """A key that sorts task2 before task10. It numbers a stored run's classes, so it must not change."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())], name


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return (
        bool(re.fullmatch(_SUFFIX_2 if lists_as_version_2() else _SUFFIX, path.suffix.lower()))
        and not path.is_dir()
    )


def files_under(folder: Path) -> list[Path]:
    return [file for path in entries(folder) for file in (files_under(path) if path.is_dir() else [path])]


def images_under(folder: Path) -> list[Path]:
    return list(filter(is_image, files_under(folder)))


def file_key(path: Path) -> int:
    """A hash of the file's bytes, which tells copies without decoding them."""
    try:
        if not path.is_file():
            raise OSError(0, "it is not a file, or is a link to nothing")
        return key_of(path.read_bytes())
    except OSError as error:
        raise DataError(f"can't read the image {path} ({error.strerror})") from error


def class_name(folder: Path) -> str:
    """The folder's name in NFC, since macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", as_text(folder.name))


def splits(folder: Path) -> tuple[Path, Path | None]:
    """Where a data set's training classes are, and its test classes if it has any."""
    inside = {path.name.lower(): path for path in subfolders(folder)}
    if "train" not in inside or not subfolders(inside["train"]):
        return folder, None
    return inside["train"], next((inside[name] for name in TEST_FOLDERS if name in inside), None)
