"""For each library, where a module keeps the settings that it was built from, and how to build it again."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from growkit.integrations.libraries import is_from
from growkit.integrations.transformers import has_config

# What constructors call an argument that holds all the settings.
_WHOLE = ("config", "cfg", "conf", "hparams", "args", "params", "settings", "options", "opt")
_WITHOUT_CONFIGS = ("torch.", "torchvision.", "timm.", "einops.")


class Config(NamedTuple):
    """The settings of the module at `path`, which it keeps as `attribute`."""

    path: str
    attribute: str
    build: Callable[[Any], nn.Module]
    # Whether a library stores the settings with the weights, so that growth keeps to what they can state.
    binds: bool = True
    # What users call the settings, and what builds a model from them.
    word: str = "config"
    loader: str = "from_pretrained after save_pretrained"

    @property
    def title(self) -> str:
        return f"the {self.word} of {self.path}" if self.path else f"the model's {self.word}"

    def covers(self, path: str) -> bool:
        return not self.path or f"{path}.".startswith(f"{self.path}.")

    def inner(self, path: str) -> str:
        """A path of the whole model as the module at `self.path` knows it."""
        return path.removeprefix(self.path).removeprefix(".")

    def can_rebuild(self, model: nn.Module) -> bool:
        """False for a user's constructor that makes a transformers model, since it may well fetch that."""
        return self.binds or not any(map(has_config, model.get_submodule(self.path).modules()))

    def stale_note(self, what: str) -> str:
        return (
            f"{self.title} can't state {what}, so {self.loader} would not rebuild this model; "
            "use growkit.save and growkit.load"
        )


def library_config(path: str, module: nn.Module) -> Config | None:
    """The settings of a module of transformers, diffusers, the hub's mixin or Lightning."""
    state, kind = vars(module), type(module)
    if "config" in state and has_config(module):
        return Config(path, "config", kind)
    if "_internal_dict" in state and is_from(module, "diffusers"):
        return Config(path, "_internal_dict", partial(from_arguments, kind))
    if state.get("_hub_mixin_config"):
        return Config(path, "_hub_mixin_config", partial(from_arguments, kind))
    if state.get("_hparams"):
        return Config(
            path, "_hparams", partial(from_arguments, kind), False, "hparams", "load_from_checkpoint"
        )
    return None


def own_config(path: str, module: nn.Module, attribute: str) -> Config | None:
    """The settings of a user's class, if its constructor takes what it keeps as `attribute`."""
    kind = type(module)
    parameters = _parameters(kind)
    required = [name for name, p in parameters.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    name = attribute if attribute in parameters else required[0] if len(required) == 1 else None
    if kind.__module__.startswith(_WITHOUT_CONFIGS) or name not in (attribute, *_WHOLE):
        return None
    loader = f"{kind.__name__}({attribute}), or a from_pretrained that calls it,"
    return Config(path, attribute, lambda settings: kind(**{name: settings}), False, attribute, loader)


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.__init__).parameters.items())[1:])  # type: ignore[misc]


def from_arguments(kind: type, settings: Any) -> nn.Module:
    """Call the constructor with those of the settings that it takes."""
    if not isinstance(settings, Mapping):
        return kind(settings)
    parameters = _parameters(kind)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {key: v for key, v in settings.items() if key in parameters or (takes_any and key[0] != "_")}
    # Lightning and the hub's mixin store the entries of a single dictionary argument as the settings.
    whole = [name for name in _WHOLE if name in parameters.keys() - given.keys()]
    return kind(**given, **dict.fromkeys(whole[:1], settings))


def validate(settings: Any) -> None:
    """Run the checks that a transformers config makes of itself when it is loaded."""
    if is_from(settings, "transformers"):
        getattr(settings, "validate", lambda: None)()


def set_label_count(settings: Any, count: int) -> None:
    """Make a transformers config give this very number as `num_labels`, and not the length of its names."""
    kind = type(settings)
    settings.__class__ = type(kind.__name__, (kind,), {"num_labels": property(lambda _: count)})


def name_as_built(name: str) -> str:
    """The path that the constructor gave something. peft, checkpointing and compiling wrap layers later."""
    return re.sub(r"\.(base_layer|_checkpoint_wrapped_module|_orig_mod)(?=\.)", "", name)
