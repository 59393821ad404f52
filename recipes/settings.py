"""From what the user wrote, in flags or a TOML file, to a checked Config."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from growkit.recipes.config import OWN_MODELS, Config
from growkit.recipes.defaults import defaults
from growkit.recipes.errors import ConfigError

FIELDS = {item.name: item for item in fields(Config)}
_KIND_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_AUTO_GROWING = ("sparsegrow", "sparsegrow-routed", "sparsegrow-projected")


def read_text(path: Path, error: type[Exception]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise error(f"can't read {path}: {cause.strerror}") from cause
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not UTF-8 text; save it with that encoding") from cause


def read_toml(path: Path) -> dict[str, Any]:
    """Keys may be spelled like flags. Paths are relative to the file, and lists stand for lists in text."""
    try:
        written = tomllib.loads(read_text(path, ConfigError))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    settings = {key.replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise ConfigError(f"{path} has one key twice, with - and with _")
    for key in ("data_dir", "out", "model"):
        if isinstance(value := settings.get(key), str) and value not in OWN_MODELS:
            beside = path.parent / Path(value).expanduser()
            settings[key] = str(beside) if key != "model" or beside.exists() else value
    return settings


def _suggest(word: Any, choices: Iterable[str]) -> str:
    close = get_close_matches(str(word).lower(), list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _checked(key: str, value: Any) -> Any:
    if key not in FIELDS:
        hint = (
            "; settings stand at the top, in no [table]" if isinstance(value, dict) else _suggest(key, FIELDS)
        )
        raise ConfigError(f"unknown setting {key!r}{hint}")
    about = FIELDS[key].metadata
    kind, choices, (low, high) = about["kind"], about["choices"], about["range"]
    if key == "groups" and isinstance(value, list) and all(isinstance(group, list) for group in value):
        value = "/".join(",".join(map(str, group)) for group in value)
    elif key == "folders" and isinstance(value, list):
        value = ",".join(map(str, value))
    elif isinstance(value, Path) or (kind is float and type(value) is int and abs(value) < 2**63):
        value = kind(value)
    if type(value) is not kind:
        raise ConfigError(f"{key} must be {_KIND_NAMES[kind]}; got {value!r}")
    if choices and value not in choices:
        hint = _suggest(value, choices) or f"; choose from {', '.join(choices)}"
        raise ConfigError(f"unknown {key} {value!r}{hint}")
    if kind in (int, float) and not low <= value <= high:
        bound = f"at most {high:g}" if value > high else f"at least {low:g}"
        raise ConfigError(f"{key} must be {bound}; got {value!r}")
    return value


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, each of its own kind and within its range."""
    return {key: _checked(key, value) for key, value in settings.items() if value is not None}


def resolve(settings: Mapping[str, Any]) -> Config:
    given = checked(settings)
    if "scenario" not in given:
        raise ConfigError(f"name a scenario: {', '.join(FIELDS['scenario'].metadata['choices'])}")
    usual = defaults(
        given["scenario"], given.get("method", Config.method), given.get("model"), given.get("tasks")
    )
    if "alpha" in given:
        usual.pop("density", None)
    if given.get("growth") in ("none", "auto"):
        usual.pop("warmup_epochs", None)
    chosen = {**usual, **given}
    for key in ("data_dir", "model"):
        path = Path(chosen.get(key, "")).expanduser()
        if key in chosen and (key == "data_dir" or (chosen[key] not in OWN_MODELS and path.exists())):
            chosen[key] = str(path.absolute())
    config = Config(**chosen)
    _check_together(config, given)
    return config


def _check_together(config: Config, given: Mapping[str, Any]) -> None:
    method, growth = config.method, config.growth
    once = [key for key in ("channels", "grow_after", "warmup_epochs") if given.get(key)]
    is_permuted = config.scenario.startswith("permuted")
    conflicts = {
        "give alpha or density, not both": config.alpha is not None and config.density is not None,
        "adaptcl is sparsegrow without growth; choose that method to grow": method == "adaptcl"
        and growth != "none",
        f"auto growth needs a measure of free capacity, which only {', '.join(_AUTO_GROWING)} have": (
            growth == "auto" and method not in _AUTO_GROWING
        ),
        f"{method} grows by widening only": method in _AUTO_GROWING[1:] and growth in ("lateral", "depth"),
        f"{growth} growth takes init preserve or random": growth in ("lateral", "depth")
        and config.init == "zero",
        f"{', '.join(once)} has no effect with growth {growth}; set growth to widen": (
            once and growth in ("none", "auto")
        ),
        "auto growth is exact; leave init at preserve": growth == "auto" and config.init != "preserve",
        "width is for mlp and resnet18; a pretrained model has its own": config.is_pretrained
        and config.width,
        "preserve is for pretrained models": config.preserve and not config.is_pretrained,
        "nesterov needs a momentum above zero": config.optimizer == "nesterov" and not config.momentum,
        f"{config.scenario} takes no groups or folders": is_permuted and (config.groups or config.folders),
        "pre-dfkd's step can't be captured: its generators train in some steps only": (
            config.capture and method == "pre-dfkd"
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise ConfigError(message)
