"""transformers' models and configs. Nothing here runs code from a model's folder."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt, CheckpointError, refusing
from growkit.integrations import timm
from growkit.integrations.libraries import is_from, optional
from growkit.limits import MAX_AMOUNT, MAX_LAYERS

# Config entries that would fetch or run something.
_UNSAFE_CONFIG = re.compile("auto_map|(attn|experts)_implementation|use_pretrained|name_or_path")
_DEPTH = re.compile(r"(^|_)(layers?|blocks?|depths?)$")


def has_config(model: nn.Module) -> bool:
    """Whether stock transformers could rebuild this model from its config."""
    return is_from(model, "transformers") and hasattr(model, "save_pretrained")


def output_width(model: nn.Module) -> int:
    """Return the width of a transformers model's last hidden state, or 0 for any other model."""
    return getattr(model.config, "hidden_size", 0) if has_config(model) else 0


def has_labels(owner: Any) -> bool:
    """A transformers config keeps its number of classes as the length of a dictionary of their names."""
    return not isinstance(owner, nn.Module) and isinstance(vars(owner).get("id2label"), dict)


def is_transformers(value: Any) -> bool:
    return is_from(value, "transformers")


def results_in(output: Mapping[str, Any]) -> list[Any]:
    """Return the parts of a model's output that growth must keep.

    Left out are views of the model's insides beside logits, which widen with it, and losses with a term
    for each block, such as the one that balances experts.
    """
    has_logits = any("logits" in key and "router" not in key for key in output)
    inside = ("hidden_state", "attentions", "past_key_values") * has_logits
    # What a tower made of an image or a sound, with the blocks that the text model never reads.
    inside += tuple(f"{tower}_outputs" for tower in ("image", "video", "audio", "vision")) * (
        has_logits or "last_hidden_state" in output
    )
    inside += ("loss",) * (has_logits and any(key in output for key in ("aux_loss", "auxiliary_outputs")))
    return [item for key, item in output.items() if not any(word in key for word in inside)]


@contextmanager
def quietly() -> Iterator[None]:
    """Without progress bars and load reports; what they would say is checked here."""
    logging = optional("transformers").utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def offline() -> Iterator[None]:
    """Some configs look names up on the hub as they are built, and a local file must never cause that."""
    constants: Any = optional("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def class_and_config(settings: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    """Return the class that a config.json names, or else its family's base class, and the config."""
    if settings.get("quantization_config"):
        raise CheckpointError(f"{folder} holds a quantised model; grow the floating-point model")
    # Each look imports a module, so the family is asked only if the named class is missing.
    exists, name = partial(hasattr, optional("transformers")), named_class(settings)
    name = name if exists(name) else next(filter(exists, family(settings)), name)
    kind = transformers_class(name or str(settings["model_type"]))
    return kind, _config(kind, settings)


def named_class(settings: dict[str, Any]) -> str:
    names = settings.get("architectures") or [""]
    return str(names[0] if isinstance(names, list) else names)


def family(settings: dict[str, Any]) -> list[str]:
    """Name the classes that the Auto classes have for the config's type of model, the base class first."""
    auto = vars(optional("transformers.models.auto.modeling_auto"))
    tables = [
        auto["MODEL_MAPPING_NAMES"],
        *(auto[key] for key in auto if re.fullmatch("MODEL_FOR.*_NAMES", key)),
    ]
    return [name for table in tables if isinstance(name := table.get(str(settings["model_type"])), str)]


def _config(kind: Any, settings: dict[str, Any]) -> Any:
    stated = {key: value for key, value in settings.items() if key != "model_type"}  # The class knows it.
    with offline():
        return kind.config_class.from_dict(_local(without_code(stated)))


def _local(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses a config that names something outside itself, or that would take minutes to build."""
    settings = {key: _local(value) if isinstance(value, dict) else value for key, value in settings.items()}
    for key, value in settings.items():
        limit = MAX_LAYERS if _DEPTH.search(str(key)) else MAX_AMOUNT if key == "num_labels" else None
        if limit and any(
            type(n) in (int, float) and n > limit for n in (value if isinstance(value, list) else [value])
        ):
            raise CheckpointError(f"the config's {key} is {value!r:.40}; the limit is {limit:,}")
    backbone = None if settings.get("backbone_config") else settings.get("backbone")
    for name in (settings.get("architecture"), backbone):
        if isinstance(name, str) and re.search(r"[:/\\]", name):
            raise CheckpointError(
                f"the config takes a part of the model from {name!r:.100}, and growkit reads nothing "
                "outside a model's folder; load it with transformers and save it again"
            )
    if isinstance(settings.get("model_args"), dict):
        timm.check_options(settings["model_args"])
    if (
        isinstance(backbone, str)
        and settings.get("backbone_kwargs")
        and settings.get("model_type") != "timm_backbone"
    ):
        # transformers would ask the hub whether this is one of its models, before it asks timm.
        settings["backbone_config"] = {
            "model_type": "timm_backbone",
            "backbone": backbone,
            **settings["backbone_kwargs"],
        }
    return settings


def transformers_class(name: str) -> Any:
    transformers = optional("transformers")
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"transformers has no model class {name[:100]!r}, and the folder has no code for it that "
            "growkit may run; load it yourself and use growkit.expand, pass --model module:factory, or "
            'correct "architectures" in config.json'
        )
    return found


def without_entries(config: Any, is_unwanted: Callable[[str, Any], Any]) -> Any:
    """Return a config as JSON without certain entries, at any depth."""
    if not isinstance(config, dict):
        return config
    return {k: without_entries(v, is_unwanted) for k, v in config.items() if not is_unwanted(str(k), v)}


def without_code(config: Any) -> Any:
    return without_entries(config, lambda key, _: _UNSAFE_CONFIG.search(key))


def build(name: str, options: dict[str, Any]) -> nn.Module:
    kind = transformers_class(name)
    with offline(), quietly():
        model = kind(_config(kind, json.loads(json.dumps(options["config"]), object_hook=special_float)))
        if options.get("generation_config"):
            model.generation_config = type(model.generation_config).from_dict(options["generation_config"])
    return model


def special_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(entry["__float__"])) if entry.keys() == {"__float__"} else entry


def adopt_generation_config(model: Any, stated: dict[str, Any] | None, settings: dict[str, Any]) -> None:
    """From generation_config.json, or else from config.json, where older folders have the settings."""
    if model.can_generate():
        kind = type(model.generation_config)
        with quietly(), refusing(CheckpointError, "transformers can't read the generation settings"):
            model.generation_config = (
                kind.from_dict(stated) if stated else kind.from_model_config(dict(settings))
            )


def write_generation_config(model: Any, folder: Path) -> None:
    """`save_pretrained` refuses settings that `from_pretrained` takes, such as an unused temperature."""
    if model.can_generate():
        with quietly():
            model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)


def fits_config(model: Any) -> bool:
    """Whether the model's config builds a model of its shapes."""
    with (
        quietly(),
        offline(),
        torch.device("meta"),
        torch.random.fork_rng([]),
        Attempt("building from the config"),
    ):
        return shapes_of(type(model)(copy.deepcopy(model.config))) == shapes_of(model)
    return False


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


class StockLoaderWarning(UserWarning):
    """A library's own `save_pretrained` would write what its `from_pretrained` can't rebuild."""


def warn_of_stock_saving(model: nn.Module, path: str = "", stacklevel: int = 3) -> None:
    if not has_config(model) or not type(model).__module__.startswith("transformers."):
        for name, child in model.named_children():
            warn_of_stock_saving(child, f"{path}.{name}".lstrip("."), stacklevel + 1)
    elif not fits_config(model):
        warnings.warn(
            f"the config of {path or type(model).__name__} can't state this growth, so from_pretrained can't "
            "rebuild what save_pretrained (or a Trainer) writes; use growkit.save and growkit.load",
            StockLoaderWarning,
            stacklevel,
        )


def folder_of(model: Any) -> Path | None:
    """Where `from_pretrained` found the model, if that is a folder."""
    name = getattr(model, "name_or_path", "") if has_config(model) else ""
    return Path(name) if name and Path(name).is_dir() else None


def cache_shortage(model: Any) -> int:
    """How many layers `generate`'s cache lacks. T5's, for one, is sized by the encoder's depth."""
    if has_config(model) and model.can_generate():
        with Attempt("making a cache"):
            room = len(optional("transformers").DynamicCache(config=model.config).layers)
            places = (vars(module).get("layer_idx") for module in model.get_decoder().modules())
            return max(0, max(place for place in places if type(place) is int) + 1 - room) if room else 0
    return 0
