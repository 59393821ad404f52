"""Find image files in a user's folders."""

import re
import unicodedata
from pathlib import Path

from growkit.recipes.errors import DataError
from growkit.recipes.tables import as_text

# Formats that Pillow may lack are listed too: a photo that can't be read is reported, and not passed over.
_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
TEST_FOLDERS = ("test", "val", "valid", "validation")


def entries(folder: Path) -> list[Path]:
    """List a folder in natural order, without what operating systems leave behind."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from error
    return sorted(found, key=lambda path: natural(path.name))


def natural(name: str) -> tuple[list[str], str]:
    """A key that sorts task2 before task10. It numbers a stored run's classes, so it must not change."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())], name


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix)) and not path.is_dir()


def images_under(folder: Path) -> list[Path]:
    found = []
    for path in entries(folder):
        found += [path] if is_image(path) else images_under(path) if path.is_dir() else []
    return found


def class_name(folder: Path) -> str:
    """The folder's name in NFC, since macOS and Linux spell accents differently."""
    return unicodedata.normalize("NFC", as_text(folder.name))


def splits(folder: Path) -> tuple[Path, Path | None]:
    """Where a data set's training classes are, and its test classes if it has any."""
    inside = {path.name.lower(): path for path in subfolders(folder)}
    if "train" not in inside or not subfolders(inside["train"]):
        return folder, None
    return inside["train"], next((inside[name] for name in TEST_FOLDERS if name in inside), None)
