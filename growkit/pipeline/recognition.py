"""Name a library's model before it grows, while its shapes are still those that the library knows."""

from torch import nn

from growkit.integrations import index, timm, torchvision
from growkit.integrations.libraries import is_from
from growkit.pipeline.history import Architecture


def suggest_architecture(model: nn.Module) -> Architecture | None:
    """What a model's class and shapes say it is. Saving checks that this really rebuilds it."""
    if name := timm.name_of(model):
        options = {"num_classes": model.num_classes, **index.options_for(f"timm:{name}", model.state_dict())}
        return Architecture("timm", name, options)
    for match in index.matches(model.state_dict()) if is_from(model, "torchvision") else ():
        if match.library == "torchvision":
            return Architecture(match.library, match.name, match.options | torchvision.options_of(model))
    return None
