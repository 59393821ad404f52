"""Lists of class names that lie in a model's folder."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from growkit.limits import MAX_METADATA_BYTES

_NAME = re.compile(r".*(label|class|synset|categor).*\.(txt|names|json)", re.IGNORECASE)


def extend_label_files(folder: Path, count: int, labels: list[str]) -> list[str]:
    """Add `labels` to each file that names `count` classes. Gives the files that are left as they were."""
    left = []
    for file in sorted(folder.rglob("*")):
        if _NAME.fullmatch(file.name) and file.is_file():
            text = None
            with suppress(ValueError, RecursionError):
                if file.stat().st_size <= MAX_METADATA_BYTES:
                    extend = _json if file.suffix.lower() == ".json" else _lines
                    text = extend(file.read_bytes().decode("utf-8-sig"), count, labels)
            if text is None:
                left.append(str(file.relative_to(folder)))
            else:
                file.write_bytes(text.encode())
    return left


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
