"""The settings from which a library, or a user's own code, builds a module again."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from growkit.integrations.libraries import is_from
from growkit.integrations.transformers import has_config


class Builder(NamedTuple):
    path: str
    # The attribute that holds the settings, what users call them, and what reads them.
    attribute: str
    word: str
    reader: str
    # Whether a library stores the settings with the weights, so that growth keeps to what they can state.
    binds: bool

    @property
    def title(self) -> str:
        return f"the {self.word} of {self.path}" if self.path else f"the model's {self.word}"


# What constructors call an argument that holds all the settings.
_WHOLE = ("config", "cfg", "conf", "hparams", "args", "params", "settings", "options", "opt")
_PRETRAINED = "from_pretrained after save_pretrained"


def library_builder(path: str, module: nn.Module) -> Builder | None:
    state = vars(module)
    if "config" in state and has_config(module):
        return Builder(path, "config", "config", _PRETRAINED, binds=True)
    if "_internal_dict" in state and is_from(module, "diffusers"):
        return Builder(path, "_internal_dict", "config", _PRETRAINED, binds=True)
    if state.get("_hub_mixin_config"):
        return Builder(path, "_hub_mixin_config", "config", _PRETRAINED, binds=True)
    if state.get("_hparams"):
        return Builder(path, "_hparams", "hparams", "load_from_checkpoint", binds=False)
    return None


def own_builder(path: str, module: nn.Module, attribute: str) -> Builder | None:
    """For a class of the user's whose constructor takes the settings that it keeps as `attribute`."""
    parameters = _parameters(type(module))
    required = [name for name, p in parameters.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if attribute in parameters or (len(required) == 1 and required[0] in _WHOLE):
        reader = f"{type(module).__name__}({attribute}), or a from_pretrained that calls it,"
        return Builder(path, attribute, attribute, reader, binds=False)
    return None


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.__init__).parameters.items())[1:])  # type: ignore[misc]


def build(kind: type, builder: Builder, settings: Any) -> nn.Module:
    parameters = _parameters(kind)
    if not (builder.attribute.startswith("_") and isinstance(settings, Mapping)):
        return kind(**{builder.attribute: settings}) if builder.attribute in parameters else kind(settings)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {key: v for key, v in settings.items() if key in parameters or (takes_any and key[0] != "_")}
    # Lightning and the hub's mixin store the entries of a single dictionary argument as the settings.
    whole = [name for name in _WHOLE if name in parameters.keys() - given.keys()]
    return kind(**given, **dict.fromkeys(whole[:1], settings))
