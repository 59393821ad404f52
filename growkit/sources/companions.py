"""Copy what belongs to a model from its folder: the files that loaders read, and no other.

The folder is often where the model was trained, so anything else in it may be private.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from growkit.errors import some
from growkit.integrations import hub, sentence_transformers
from growkit.integrations.transformers_folders import code_files, without_local_paths
from growkit.sources.label_files import with_labels
from growkit.store.files import as_private_as


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def copy_companions(
    source: Path, target: Path, used: Collection[Path], old_count: int, labels: list[str]
) -> list[str]:
    """Copy the model's files into the grown folder, and return notes for the report.

    Args:
        used: Files that have gone into the grown model, such as its old weights.
        old_count: The number of classes before the growth. A list of as many names is a label file.
        labels: The names of the new classes.
    """
    files = list(_model_files(source))
    settings = [target / "config.json", *(file for file in files if file.match("*config.json"))]
    code = code_files(source, [file for file in (*settings, source / "modules.json") if file.is_file()])
    for file in (*files, *code, *_vocabularies(source, code)):
        if _is_own(file, source):
            _copy(file, target / file.relative_to(source))
    for file in source.iterdir():
        is_listing = _matches(file.name, hub.LABEL_FILES) and _is_own(file, source)
        if is_listing and (text := with_labels(file, old_count, labels)) is not None:
            _copy(file, target / file.name, text)
    left = [
        f"{path.name}/" if path.is_dir() else path.name
        for path in sorted(source.iterdir())
        if not (path in used or path.name.startswith(".") or (target / path.name.lower()).exists())
        if not (target / path.name).exists()
    ]
    notes = [f"left out, as no part of the grown model: {some(left, 20)}"] * bool(left)
    if (target / "README.md").is_file():
        notes.append("README.md is copied as it is, and describes the model before its growth")
    return notes


def _model_files(source: Path) -> Iterator[Path]:
    layers = sentence_transformers.layer_names(source)
    for path in sorted(source.iterdir()):
        if not path.is_dir():
            yield from [path] * _matches(path.name, hub.MODEL_FILES)
        elif not path.is_symlink():
            names = [
                name
                for folder, own in hub.MODEL_FOLDERS.items()
                if _matches(path.name, [folder])
                for name in own
            ]
            names += hub.MODULE_FILES * (path.name in layers)
            yield from (file for file in (path.rglob("*") if names else ()) if _matches(file.name, names))


def _vocabularies(source: Path, code: Collection[Path]) -> list[Path]:
    """A tokenizer with code of its own names its files there."""
    text = "".join(file.read_text(errors="replace") for file in code if "tokeniz" in file.name)
    return [file for file in source.iterdir() if f'"{file.name}"' in text.replace("'", '"')]


def _is_own(file: Path, root: Path) -> bool:
    """A link may lead into the hub's cache, or to a tokenizer that is shared, and to nothing else outside."""
    real = Path(os.path.realpath(file))
    is_inside = real.is_relative_to(os.path.realpath(root)) or "blobs" in real.parts
    is_shared = real.name == file.name and _matches(file.name, hub.TOKENIZER_FILES)
    return real.is_file() and (is_inside or is_shared)


def _copy(file: Path, copy: Path, text: str | None = None) -> None:
    if copy.exists() or copy.with_name(copy.name.lower()).exists():
        return
    if text is None and file.match("*config.json"):
        with suppress(ValueError, RecursionError):
            stated = json.loads(file.read_bytes())
            text = None if (kept := without_local_paths(stated)) == stated else json.dumps(kept, indent=2)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with as_private_as(file):
        if text is None:
            shutil.copyfile(file, copy)
        else:
            copy.write_bytes(text.encode())
