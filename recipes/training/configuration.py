"""From what the user wrote, or a run stored, to a whole and checked Config."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from growkit.recipes.config.checking import normalised, unknown, validated
from growkit.recipes.config.shared import OWN_MODELS, Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.scenarios.catalog import SCENARIOS
from growkit.recipes.training.method import REGISTERED, Method

_PRETRAINED = {"pixels": "model", "optimizer": "adam", "lr": 1e-3, "epochs": 3, "head": "seen"}


def methods() -> dict[str, type[Method]]:
    """Those of recipes/methods, and any other subclass of Method that has a name."""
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


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is younger than a stored run takes the value that the run had in effect."""
    about = {f.alias or name: f.json_schema_extra for name, f in config_class().model_fields.items()}
    return {key: extra["missing"] for key, extra in about.items() if isinstance(extra, dict)} | dict(stored)


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = normalised(config_class(), settings)
    for key in ("data_dir", "model"):
        if isinstance(value := given.get(key), str):
            path = Path(value).expanduser()
            if key == "data_dir" or (value not in OWN_MODELS and path.exists()):
                given[key] = str(path.absolute())
    return given


def changed(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
    """A stored run's settings, but for those given."""
    config = validated(config_class(), completed(stored) | _given(settings))
    for what, name, known in (("scenario", config.scenario, SCENARIOS), ("method", config.method, methods())):
        if name not in known:
            raise unknown(what, name, known)
    return config


def resolve(settings: Mapping[str, Any]) -> Config:
    """With the defaults of the scenario, the method and the model."""
    given, kind = _given(settings), config_class()
    if "scenario" not in given:
        raise ConfigError(f"name a scenario: {', '.join(SCENARIOS)}")
    config = changed(validated(kind, given).stored(), {})
    scenario, method = SCENARIOS[config.scenario], methods()[config.method]
    config = validated(kind, scenario.defaults | given)
    usual = scenario.defaults | method.defaults(config)
    if config.is_pretrained:
        usual |= _PRETRAINED | method.pretrained_defaults
    else:
        usual["width"] = 512 if config.model == "mlp" else 64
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
