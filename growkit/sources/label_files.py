"""Lists of class names that lie in a model's folder or in its checkpoint."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from growkit.limits import MAX_METADATA_BYTES

_ENTRY = re.compile(
    r"(?i)classes|labels|categories|(class|label)_?names|(class|label)(_to_|2)idx?|idx?(_to_|2)(class|label)"
)


def labels_in(entries: Mapping[Any, Any]) -> dict[str, str]:
    """Pick the entries of a checkpoint that name classes, as text. A list with repeats labels samples."""
    found = {}
    for key, value in entries.items():
        if _ENTRY.fullmatch(str(key)) and isinstance(value, str | list | tuple | dict):
            with suppress(TypeError, ValueError):
                if isinstance(value, str | dict) or len(set(value)) == len(value):
                    found[key] = value if isinstance(value, str) else json.dumps(value)
    return found


def with_labels(file: Path, count: int, labels: list[str]) -> str | None:
    """Return the text of a file that names `count` classes, with `labels` added. None for any other file."""
    with suppress(ValueError, RecursionError):
        if count and file.stat().st_size <= MAX_METADATA_BYTES:
            extend = _json if file.suffix.lower() == ".json" else _lines
            return extend(file.read_bytes().decode("utf-8-sig"), count, labels)
    return None


def _lines(text: str, count: int, labels: list[str]) -> str | None:
    lines, ending = text.rstrip().splitlines(), "\r\n" if "\r\n" in text else "\n"
    return ending.join([*lines, *labels, ""]) if len(lines) == count else None


def _json(text: str, count: int, labels: list[str]) -> str | None:
    """A list of names, names by index, or indices by name."""
    data: Any = json.loads(text)
    new = dict(enumerate(labels, count))
    if isinstance(data, list) and [type(name) for name in data] == [str] * count:
        data += labels
    elif isinstance(data, dict) and [type(data.get(str(i))) for i in range(len(data))] == [str] * count:
        data |= {str(index): name for index, name in new.items()}
    elif isinstance(data, dict) and sorted(map(repr, data.values())) == sorted(map(repr, range(count))):
        data |= {name: index for index, name in new.items()}
    else:
        return None
    return json.dumps(data, indent=2, ensure_ascii=False)
