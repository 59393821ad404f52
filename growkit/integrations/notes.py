"""A text in the config of a transformers or diffusers model, which their own saving and loading keep."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from growkit.errors import Attempt
from growkit.integrations import diffusers
from growkit.integrations.libraries import is_from
from growkit.integrations.transformers import folder_of, has_config


def takes_note(model: nn.Module) -> bool:
    return has_config(model) or diffusers.is_model(model)


def read_note(model: Any) -> Any:
    if diffusers.is_model(model):
        return model.config.get(diffusers.NOTE)
    return vars(model.config).get(diffusers.NOTE) if has_config(model) else None


def write_note(model: Any, text: str) -> None:
    if has_config(model):
        vars(model.config)[diffusers.NOTE] = text
    else:
        model.register_to_config(**{diffusers.NOTE: text})


def is_pretrained(model: Any) -> bool:
    """Whether `from_pretrained` made this very module."""
    return takes_note(model) and bool(getattr(model.config, "_name_or_path", ""))


def pretrained_children(model: nn.Module) -> list[str]:
    """The modules of a SentenceTransformer that its folder lists, and so had weights for."""
    if is_from(model, "sentence_transformers"):
        for folder in filter(None, map(folder_of, model.modules())):
            with Attempt("reading modules.json"):
                return [str(entry["name"]) for entry in json.loads(Path(folder, "modules.json").read_bytes())]
    return []
