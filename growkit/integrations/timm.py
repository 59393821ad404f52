"""timm's models, by name or from the config.json of their folders."""

from typing import Any

from torch import nn

from growkit.errors import CheckpointError, first_line
from growkit.integrations.libraries import optional


def build(name: str, options: dict[str, Any]) -> nn.Module:
    timm = optional("timm")
    if ":" in name or "/" in name or not timm.is_model(name):
        raise ValueError("timm has no such model")
    if unsafe := [
        key for key in options if any(word in key for word in ("pretrained", "path", "dir", "file"))
    ]:
        raise ValueError(f"{unsafe[0]} is not an option that a file may set")
    return timm.create_model(name, pretrained=False, **options)


def is_config(settings: dict[str, Any]) -> bool:
    """Older versions of timm wrote the entries of `pretrained_cfg` at the top."""
    return "architecture" in settings and ("pretrained_cfg" in settings or "first_conv" in settings)


def read_config(settings: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The model's name, the options that its weights may correct, and those that they may not."""
    try:
        tag = settings.get("pretrained_cfg", settings).get("tag")
        name = str(settings["architecture"])
        if tag and f"{name}.{tag}" in optional("timm").list_pretrained():
            name = f"{name}.{tag}"
        stated: dict[str, Any] = {
            key: settings[key] for key in ("num_classes", "global_pool") if key in settings
        }
        return name, stated, {**settings.get("model_args", {})}
    except (AttributeError, TypeError) as error:
        raise CheckpointError(
            f"config.json is not laid out as timm writes it ({first_line(error)})"
        ) from error


def name_of(model: nn.Module) -> str | None:
    settings = vars(model).get("pretrained_cfg")
    if not settings or not type(model).__module__.startswith("timm."):
        return None
    return ".".join(part for part in (settings["architecture"], settings.get("tag")) if part)


def input_shape(model: nn.Module) -> list[int] | None:
    if not (settings := vars(model).get("pretrained_cfg")):
        return None
    channels, *sides = settings["input_size"]
    sides = getattr(getattr(model, "patch_embed", None), "img_size", None) or sides
    return [1, getattr(model, "in_chans", channels), *sides]
