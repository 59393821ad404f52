"""transformers' models and configs. Nothing here runs code from a model's folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from growkit.errors import CheckpointError, refusing
from growkit.integrations.libraries import is_from, optional

# Config entries that would fetch or run something.
_UNSAFE_CONFIG = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained",
    "name_or_path",
)
# What a tokenizer or processor needs. Weights in other formats would be stale, and code is not passed on.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "LICENSE*")


def has_config(model: nn.Module) -> bool:
    """Whether stock transformers could rebuild this model from its config."""
    return is_from(model, "transformers") and hasattr(model, "save_pretrained")


def has_labels(owner: Any) -> bool:
    """A transformers config keeps its number of classes as the length of a dictionary of their names."""
    return not isinstance(owner, nn.Module) and isinstance(vars(owner).get("id2label"), dict)


def is_transformers(value: Any) -> bool:
    return is_from(value, "transformers")


def results_in(output: Mapping[str, Any]) -> list[Any]:
    """Beside logits, transformers models return views of their insides, which widen with them."""
    inside = ("hidden_state", "attentions", "past_key_values") * any("logits" in key for key in output)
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


def class_and_config(settings: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    if settings.get("quantization_config"):
        raise CheckpointError(f"{folder} holds a quantised model; grow the floating-point model")
    auto = optional("transformers.models.auto.modeling_auto")
    name = (settings.get("architectures") or [None])[0] or auto.MODEL_MAPPING_NAMES.get(
        settings["model_type"]
    )
    kind = transformers_class(str(name or settings["model_type"]))
    return kind, kind.config_class.from_dict(without_code(settings))


def transformers_class(name: str) -> Any:
    transformers = optional("transformers")
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"transformers has no model class {name[:100]!r}, and growkit runs no code from a model's "
            "folder; load it yourself and use growkit.expand, or pass --model module:factory"
        )
    return found


def without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    safe = {
        key: value for key, value in config.items() if not any(word in str(key) for word in _UNSAFE_CONFIG)
    }
    return {key: without_code(value) for key, value in safe.items()}


def build(name: str, options: dict[str, Any]) -> nn.Module:
    kind = transformers_class(name)
    model = kind(kind.config_class.from_dict(without_code(options["config"])))
    if options.get("generation_config"):
        model.generation_config = type(model.generation_config).from_dict(options["generation_config"])
    return model


def read_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate() and (folder / "generation_config.json").is_file():
        with quietly(), refusing(CheckpointError, f"transformers can't load {folder}"):
            model.generation_config = type(model.generation_config).from_pretrained(folder)
