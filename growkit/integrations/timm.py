"""timm's models, by name or from the config.json of their folders."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from growkit.errors import CheckpointError, first_line
from growkit.integrations.libraries import optional

_LOCAL_ORIGIN = ("file", "state_dict", "source")


def build(name: str, options: dict[str, Any]) -> nn.Module:
    timm = optional("timm")
    if ":" in name or "/" in name or not timm.is_model(name):
        raise ValueError("timm has no such model")
    check_options(options)
    return timm.create_model(name, pretrained=False, **options)


def check_options(options: dict[str, Any]) -> None:
    """`drop_path_rate` and `pretrained_window_sizes` are numbers, and fetch nothing."""
    for key, value in options.items():
        is_number = all(
            type(item) in (int, float) for item in (value if isinstance(value, list) else [value])
        )
        is_suspect = any(word in key for word in ("pretrained", "path", "dir", "file"))
        if key in ("pretrained", "checkpoint_path") or (is_suspect and not is_number):
            raise ValueError(f"{key} is not an option that a file may set")


def options_of(model: Any) -> dict[str, Any]:
    """The arguments that the model was made with, as far as they are known and JSON can hold them."""
    options: dict[str, Any] = {}
    for key, value in vars(model).get("_model_args", {}).items():
        with suppress(TypeError, ValueError):
            check_options(option := json.loads(json.dumps({key: value})))
            options |= option
    if (indices := getattr(getattr(model, "feature_info", None), "out_indices", None)) is not None:
        return options | {"features_only": True, "out_indices": list(indices)}
    return options | ({"num_classes": model.num_classes} if hasattr(model, "num_classes") else {})


def constructor_arguments(kind: type, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """What `kind` is called with for the named model. timm keeps that nowhere."""
    construct, calls = kind.__init__, []  # type: ignore[misc]

    def spy(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(construct).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append(bound.arguments | bound.arguments.get("kwargs", {}))
        construct(*args, **kwargs)

    with mock.patch.object(kind, "__init__", spy):
        build(name, options)
    return calls[0]


@contextmanager
def without_origin(model: nn.Module) -> Iterator[None]:
    """Inside, the model's settings don't say from which file its weights came."""
    places = [(vars(m), key) for m in model.modules() for key in ("pretrained_cfg", "default_cfg")]
    kept = [(state, key, state[key]) for state, key in places if isinstance(state.get(key), dict)]
    try:
        for state, key, settings in kept:
            state[key] = {name: value for name, value in settings.items() if name not in _LOCAL_ORIGIN}
        yield
    finally:
        for state, key, settings in kept:
            state[key] = settings


def write_config(model: Any, folder: Path, arguments: dict[str, Any]) -> None:
    settings = {key: value for key, value in model.pretrained_cfg.items() if value is not None}
    for source in (*_LOCAL_ORIGIN, "url", "hf_hub_id", "hf_hub_filename", "label_offset"):
        settings.pop(source, None)
    config = {
        "architecture": settings.pop("architecture"),
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        **{key: settings.pop(key) for key in ("label_names", "label_descriptions") if key in settings},
        "model_args": {key: value for key, value in arguments.items() if key != "num_classes"},
        "pretrained_cfg": settings | {"num_classes": model.num_classes, "custom_load": False},
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def adopt_config(model: Any, settings: dict[str, Any]) -> None:
    """Give the model the preprocessing and the labels of its folder."""
    stated = dict(settings.get("pretrained_cfg", settings))
    stated |= {key: settings[key] for key in ("label_names", "label_descriptions") if key in settings}
    if "labels" in stated:
        stated["label_names"] = stated.pop("labels")
    own = model.pretrained_cfg
    known = {*own, "label_names", "label_descriptions", "test_input_size", "test_crop_pct", "license"}
    known -= {"architecture", "tag", "url", "hf_hub_id", "hf_hub_filename", *_LOCAL_ORIGIN}
    kept = {
        k: tuple(v) if isinstance(v, list) and k != "label_names" else v
        for k, v in stated.items()
        if k in known
    }
    model.pretrained_cfg = model.default_cfg = own | kept


def without_background_class(settings: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """Drop the classifier's first `label_offset` rows, as timm does with weights from TensorFlow."""
    stated = settings.get("pretrained_cfg", settings)
    if not isinstance(stated, dict) or type(offset := stated.get("label_offset")) is not int:
        return tensors
    heads = stated.get("classifier")
    heads, rows = heads if isinstance(heads, list) else [heads], settings.get("num_classes", 0)
    # A fine-tuned model's config keeps the offset, though its head has no such rows.
    return {
        key: t[offset:] if key.rpartition(".")[0] in heads and t.ndim and len(t) - offset == rows else t
        for key, t in tensors.items()
    }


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
