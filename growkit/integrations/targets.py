"""Build the model that a target names, with its shapes and without its weights."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import RequestError, refusing
from growkit.integrations import diffusers, hub, timm, torchvision, transformers
from growkit.integrations.json_files import read_json
from growkit.integrations.libraries import is_from, optional
from growkit.store.files import find
from growkit.torch_private import Convolution

# Fields of a transformers config that say where it came from, or that belong to the source's task.
_NOT_SHAPE = ("_", "transformers_version", "architectures", "dtype", "id2label", "label2id", "auto_map")


@contextmanager
def without_weights() -> Iterator[None]:
    """Inside, parameters move to the meta device as they are made. Buffers get their values."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(on_meta),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def config_at(name: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Read the config.json that a path or a hub id stands for. None if there is none."""
    path = Path(name)
    if path.is_dir():
        return read_json(file) if (file := find(path, "config.json")) else None
    if path.is_file():
        return read_json(path) if path.suffix.lower() == ".json" else None
    if not isinstance(name, str) or not hub.is_hub_id(name):
        return None
    return config_at(hub.download(name, weights=False))


def open_target(target: Any, source: nn.Module) -> Any:
    """Return the target as a module or, for transformers, as a config. A name gets the source's classes."""
    if isinstance(target, nn.Module) or is_from(target, "transformers"):
        return target
    if isinstance(target, str) and not Path(target).exists() and (named := _named(target, source)):
        return named
    settings = dict(target) if isinstance(target, Mapping) else config_at(target)
    with refusing(RequestError, f"can't build the target {str(target)[:100]}"):
        if settings and "model_type" in settings:
            return transformers.class_and_config(settings, Path())[1]
        if settings and timm.is_config(settings):
            name, _, options = timm.read_config(settings)
            return _built(timm.build, name, options | _interface(source))
        if settings and diffusers.is_config(settings):
            return _built(diffusers.build, settings["_class_name"], {"config": diffusers.public(settings)})
    raise RequestError(
        f"the target {str(target)[:100]} is no config.json of transformers, timm or diffusers, no folder or "
        "hub id that has one, and no name such as torchvision:resnet34"
    )


def _named(target: str, source: nn.Module) -> nn.Module | None:
    library, _, name = target.strip().lower().rpartition(":")
    library = library or next((each for each in ("timm", "torchvision") if is_from(source, each)), "")
    if "/" in name or library not in ("timm", "torchvision"):
        return None
    with refusing(RequestError, f"can't build the target {library}:{name[:100]}"):
        return _built(timm.build if library == "timm" else torchvision.build, name, _interface(source))


def _built(
    build: Callable[[str, dict[str, Any]], nn.Module], name: str, options: dict[str, Any]
) -> nn.Module:
    with without_weights():
        return build(name, options).eval()


def _interface(source: nn.Module) -> dict[str, Any]:
    """The options that give a model the inputs and the classes of this one."""
    layers = [module for module in source.modules() if isinstance(module, nn.Linear | Convolution)]
    stem = next((layer for layer in layers if isinstance(layer, Convolution)), None)
    options = {"num_classes": len(layers[-1].weight)} if layers else {}
    options |= {"in_chans": stem.in_channels} if stem else {}
    stated = timm.options_of(source) if timm.name_of(source) else {}
    return options | {key: stated[key] for key in ("num_classes", "img_size") if key in stated}


def fields_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """The fields of a transformers config and of those inside it, by dotted name."""
    fields: dict[str, Any] = {}
    for name, value in vars(config).items():
        if is_from(value, "transformers"):
            fields |= fields_of(value, f"{prefix}{name}.")
        elif not name.startswith(_NOT_SHAPE):
            fields[prefix + name] = value
    return fields


def built_with(model: Any, fields: Mapping[str, Any]) -> nn.Module:
    """Build a transformers model again, without weights, from its config with these fields changed."""
    config = copy.deepcopy(model.config)
    for path, value in fields.items():
        *outer, name = path.split(".")
        owner = config
        for step in outer:
            owner = getattr(owner, step)
        vars(owner)[name] = copy.deepcopy(value)
    with transformers.quietly(), transformers.offline(), without_weights():
        return type(model)(config).eval()


def base_shapes(config: Any) -> set[torch.Size]:
    """The shapes of the parameters of the headless model that a config of any family describes."""
    with transformers.quietly(), transformers.offline(), without_weights():
        return {p.shape for p in optional("transformers").AutoModel.from_config(config).parameters()}


def stays_with_source(field: str, own: Any, wanted: Any) -> bool:
    """Whether a field keeps the source's value though it shapes a tensor: no token or head is given up."""
    name = field.rpartition(".")[2]
    is_smaller_vocabulary = name.endswith("vocab_size") and isinstance(wanted, int) and wanted < (own or 0)
    return is_smaller_vocabulary or (name == "tie_word_embeddings" and not own)


def stretched_rotary(config: Any, ratio: float) -> dict[str, Any]:
    """The fields with which `ratio` times as many rotary pairs begin with the frequencies that there are."""
    return {
        name: value | {"rope_theta": float(value["rope_theta"]) ** ratio}
        for name, value in fields_of(config).items()
        if isinstance(value, dict) and "rope_theta" in value
    }


def note_untied(model: nn.Module) -> None:
    """Keep transformers from tying the output layer to the embeddings again."""
    for module in filter(transformers.has_config, model.modules()):
        state = vars(module)
        if vars(state["config"]).get("tie_word_embeddings"):
            state["config"].tie_word_embeddings = False
        if "all_tied_weights_keys" in state:
            state["all_tied_weights_keys"] = {}
