"""From what the user wrote, or a run stored, to a whole and checked Config."""

import os
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from growkit.recipes.config.shared import OWN_MODELS, Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.scenarios.catalog import SCENARIOS
from growkit.recipes.training.method import REGISTERED, Method
from pydantic import ValidationError

from growkit.options import explain, unknown

# What a preset sets for every method. A method's own `presets` and `defaults` add to it.
_ADAM = {"optimizer": "adam", "lr": 1e-3}
_PRESETS = {
    "pretrained": {**_ADAM, "pixels": "model", "epochs": 3, "head": "seen"},
    "scratch": {**_ADAM, "epochs": 10},
}


def methods() -> dict[str, type[Method]]:
    """Every method by its name: those of recipes/methods, and any other named subclass of Method."""
    package = import_module("growkit.recipes.methods")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return REGISTERED


@cache
def _joined(parts: tuple[type[Config], ...]) -> type[Config]:
    leaves = [part for part in parts if not any(part in other.__mro__[1:] for other in parts)]
    return type("RunConfig", tuple(leaves), {"__module__": __name__})


def config_class() -> type[Config]:
    """Every method's settings in one model, so that one TOML file serves a comparison of methods."""
    return _joined(tuple(dict.fromkeys(method.Settings for method in methods().values())))


def used_keys(method: str) -> list[str]:
    """The settings that bear on a run of this method."""
    kind = methods()[method].Settings if method in methods() else config_class()
    return [field.alias or name for name, field in kind.model_fields.items()]


def keys_to_store(method: str) -> set[str]:
    """The settings of this method and of growkit's own. Those of others would need their files to be read."""
    own = [name for name, kind in methods().items() if kind.__module__.startswith("growkit.")]
    return {key for name in (*own, method) for key in used_keys(name)}


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that are younger than a stored run, with the values that it had in effect."""
    about = {f.alias or name: f.json_schema_extra for name, f in config_class().model_fields.items()}
    missing = {key: extra["missing"] for key, extra in about.items() if isinstance(extra, dict)}
    renamed = {"threshold_mode" if key == "reading" else key: value for key, value in stored.items()}
    return missing | OWN_MODELS.get(str(stored.get("model")), {}) | renamed


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, with lists as text and paths absolute."""
    given = {key: str(v) if isinstance(v, Path) else v for key, v in settings.items() if v is not None}
    for key, value in given.items():
        if key == "groups" and isinstance(value, list) and all(isinstance(group, list) for group in value):
            given[key] = "/".join(",".join(map(str, group)) for group in value)
        elif key == "folders" and isinstance(value, list):
            given[key] = ",".join(map(str, value))
        elif key in ("data_dir", "model") and isinstance(value, str):
            path = Path(value).expanduser()
            if key == "data_dir" or (value not in OWN_MODELS and path.exists()):
                given[key] = os.path.abspath(path)
        elif isinstance(value, dict):
            raise ConfigError(f"unknown setting {key!r}; settings stand at the top, in no [table]")
    return given


def validated(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(explain(error, kind)) from error


def changed(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
    """A stored run's settings, but for those given."""
    merged = completed(stored) | _given(settings)
    if isinstance(method := merged.get("method"), str) and method not in methods():
        raise ConfigError(f"{unknown('method', method, methods())} (your own is given as file.py:Class)")
    config = validated(config_class(), merged)
    if config.scenario not in SCENARIOS:
        raise ConfigError(unknown("scenario", config.scenario, SCENARIOS))
    return config


def resolve(settings: Mapping[str, Any], is_trained: bool = True) -> Config:
    """Complete the user's settings with the defaults of the scenario, the method and the preset."""
    given, kind = _given(settings), config_class()
    if "scenario" not in given:
        raise ConfigError(f"name a scenario: {', '.join(SCENARIOS)}")
    config = changed(validated(kind, given).stored(), {})
    scenario, method = SCENARIOS[config.scenario], methods()[config.method]
    usual = scenario.defaults | OWN_MODELS.get((scenario.defaults | given).get("model", config.model), {})
    usual |= {} if is_trained else {"preset": "scratch"}
    config = validated(kind, usual | given)
    usual |= method.defaults(config) | _PRESETS.get(config.preset, {}) | method.presets.get(config.preset, {})
    if given.get("growth") in ("none", "auto"):
        usual.pop("warmup_epochs", None)
    config = validated(kind, usual | given)
    growth, once = config.growth, [k for k in ("channels", "grow_after", "warmup_epochs") if given.get(k)]
    conflicts = config.conflicts() | {
        f"{config.method} takes growth {', '.join(method.growths)}"
        + "; auto growth needs a measure of free capacity" * (growth == "auto"): growth not in method.growths,
        f"{', '.join(once)} has no effect with growth {growth}; set growth to widen": (
            once and growth in ("none", "auto")
        ),
        f"{config.scenario} has no neighbouring pixels to shift": scenario.permutes
        and config.augment != "none",
        f"{config.scenario} takes no groups or folders": scenario.permutes
        and (config.groups or config.folders),
    }
    if message := next((message for message, applies in conflicts.items() if applies), None):
        raise ConfigError(message)
    return config
