"""Name a library's model before it grows, while its shapes are still those that the library knows."""

from contextlib import suppress

from torch import nn

from growkit.integrations import diffusers, index, timm, torchvision
from growkit.integrations.keys import standard_keys
from growkit.integrations.libraries import is_from
from growkit.pipeline.history import Architecture


def suggest_architecture(model: nn.Module) -> Architecture | None:
    """What a model's class and shapes say it is. Saving checks that this really rebuilds it."""
    if name := timm.name_of(model):
        options = timm.options_of(model)
        if "features_only" not in options:
            # The weights show a head or stem that was replaced; a head of several layers they don't.
            shown = index.options_for(f"timm:{name}", model.state_dict())
            options |= {key: size for key, size in shown.items() if size or key not in options}
        return Architecture("timm", name, options)
    if diffusers.is_model(model) and type(model).__module__.startswith("diffusers."):
        with suppress(TypeError):
            return Architecture("diffusers", type(model).__name__, {"config": diffusers.public(model.config)})
    if detector := torchvision.recognise_detector(model):
        return Architecture("torchvision", *detector)
    states = [model.state_dict(), *standard_keys(model.state_dict())] if is_from(model, "torchvision") else []
    for match in (match for state in states for match in index.matches(state)):
        if match.library == "torchvision":
            return Architecture(match.library, match.name, match.options | torchvision.options_of(model))
    return None
