"""Text files: a user's TOML, and the JSON of a run."""

import json
import tomllib
from pathlib import Path
from typing import Any

from growkit.recipes.config.shared import OWN_MODELS
from growkit.recipes.errors import ConfigError, RunError

from growkit.errors import refusing
from growkit.store.files import atomic

VERSION = 3


def read_text(path: Path, error: type[Exception]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise error(f"can't read {path}: {cause.strerror}") from cause
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not UTF-8 text; save it with that encoding") from cause


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write_text(text, encoding="utf-8", newline="")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a run's settings. Keys may be spelled like flags, and paths are relative to the file."""
    text = read_text(path, ConfigError)
    with refusing(ConfigError, f"{path} is not valid TOML"):
        written = tomllib.loads(text)
    settings = {key.replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise ConfigError(f"{path} has one key twice, with - and with _")
    for key in ("scenario", "model", "method"):
        if isinstance(value := settings.get(key), str) and ".py:" in value:
            settings[key] = str(path.parent.resolve() / Path(value).expanduser())
    for key in ("data_dir", "out", "model"):
        if isinstance(value := settings.get(key), str) and value not in OWN_MODELS:
            beside = path.parent / Path(value).expanduser()
            settings[key] = str(beside) if key != "model" or beside.exists() else value
    return settings


def parse_versioned(text: str, where: object) -> dict[str, Any]:
    with refusing(RunError, f"{where} is not valid JSON"):
        data = json.loads(text)
    if type(data) is not dict or type(data.get("version")) is not int or type(data.get("config")) is not dict:
        raise RunError(f"{where} was not written by growkit run")
    if data["version"] > VERSION:
        raise RunError(
            f"{where} has version {data['version']}, and this growkit reads up to {VERSION}; upgrade it"
        )
    return data


def read_json(path: Path) -> dict[str, Any]:
    return parse_versioned(read_text(path, RunError), path)
