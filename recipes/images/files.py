"""Find image files in a user's folders."""

import re
from pathlib import Path

from growkit.recipes.errors import DataError

# Formats that Pillow may lack are listed too: a photo that can't be read is reported, and not passed over.
_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)


def entries(folder: Path) -> list[Path]:
    """Without what operating systems leave behind, and with task2 before task10."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise DataError(f"can't read {folder}: {error.strerror}") from error
    return sorted(found, key=lambda path: natural(path.name))


def natural(name: str) -> tuple[list[str], str]:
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
