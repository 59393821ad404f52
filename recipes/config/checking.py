"""Put pydantic's findings in a user's words."""

import reprlib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError
from pydantic import ValidationError

_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
}


def unknown(what: str, word: Any, choices: Iterable[str]) -> ConfigError:
    close = get_close_matches(str(word).lower(), choices := list(choices), n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return ConfigError(f"unknown {what} {word!r}; {hint}")


def normalised(kind: type[Config], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, under their stored keys, with paths and lists as text."""
    keys = {name: field.alias for name, field in kind.model_fields.items() if field.alias}
    given = {}
    for name, value in settings.items():
        if name == "groups" and isinstance(value, list) and all(isinstance(group, list) for group in value):
            value = "/".join(",".join(map(str, group)) for group in value)
        elif name == "folders" and isinstance(value, list):
            value = ",".join(map(str, value))
        if value is not None:
            given[keys.get(name, name)] = str(value) if isinstance(value, Path) else value
    return given


def validated(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        found, fields = error.errors()[0], {f.alias or name: f for name, f in kind.model_fields.items()}
        key, value = ".".join(map(str, found["loc"])), found["input"]
        if found["type"] == "extra_forbidden" and isinstance(value, dict):
            raise ConfigError(f"unknown setting {key!r}; settings stand at the top, in no [table]") from error
        if found["type"] == "extra_forbidden":
            raise unknown("setting", key, fields) from error
        if found["type"] == "literal_error":
            raise unknown(key, value, get_args(fields[key].annotation)) from error
        wanted = _WANTED.get(found["type"], "").format(**found.get("ctx", {}))
        problem = f" must be {wanted}" if wanted else f": {found['msg']}"
        raise ConfigError(f"{key}{problem}; got {reprlib.repr(value)}") from error
