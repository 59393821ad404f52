"""diffusers' models and their folders. Nothing here runs code from a folder."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError
from growkit.integrations.libraries import is_from, optional

WEIGHTS = "diffusion_pytorch_model.safetensors"
# The key of growkit's note in a config. diffusers keeps one with an underscore, and doesn't warn of it.
NOTE = "_growkit_new_entries"
# A smaller image than the model's own has the same channels.
_SIDE, _TOKENS = 16, 7


def is_model(model: Any) -> bool:
    return is_from(model, "diffusers") and "_internal_dict" in vars(model)


def is_config(settings: dict[str, Any]) -> bool:
    return "_class_name" in settings and "_diffusers_version" in settings


def check_not_pipeline(folder: Path) -> None:
    if (folder / "model_index.json").is_file():
        parts = ", ".join(sorted(file.parent.name for file in folder.glob("*/config.json")))
        raise CheckpointError(
            f"{folder} is a pipeline of several models ({parts}); grow one of their folders, and put the "
            "result in its place"
        )


def public(settings: Any) -> dict[str, Any]:
    """A config as JSON, without what says where it came from."""
    return json.loads(
        json.dumps({key: value for key, value in settings.items() if not key.startswith("_") or key == NOTE})
    )


def build(name: str, options: dict[str, Any]) -> nn.Module:
    diffusers = optional("diffusers")
    kind: Any = getattr(diffusers, name, None) if name.isidentifier() else None
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise ValueError("diffusers has no such model class")
    if options["config"].get("quantization_config"):
        raise CheckpointError("the model is quantised; grow the floating-point model")
    return getattr(diffusers, name).from_config(public(options["config"]))


def current_keys(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Old folders have other names for the attention's weights."""
    tensors = dict(tensors)
    getattr(model, "_fix_state_dict_keys_on_load", lambda _: None)(tensors)
    return tensors


def write_config(model: Any, folder: Path, changes: dict[str, Any]) -> None:
    stated = json.loads(model.to_json_string()) | changes
    stated.pop("_name_or_path", None)
    (folder / "config.json").write_text(json.dumps(stated, indent=2))


def inputs_for(model: Any) -> Iterator[dict[str, Any]]:
    """A noisy sample and a timestep, with ever more of the conditions that the forward pass takes."""
    config, accepted = model.config, list(inspect.signature(model.forward).parameters)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: Any) -> torch.Tensor | None:
        return torch.randn(1, *shape, generator=generator) if all(type(n) is int for n in shape) else None

    def setting(*names: str) -> Any:
        found = next((config[name] for name in names if config.get(name)), None)
        return found[0] if isinstance(found, list | tuple) else found

    text = setting("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
    needed = {
        "timestep": torch.tensor([1]),
        "encoder_hidden_states": noise(_TOKENS, text),
        "pooled_projections": noise(setting("pooled_projection_dim")),
    }
    conditions: list[dict[str, Any]] = [{}, {"class_labels": torch.tensor([1])}]
    if config.get("addition_embed_type") == "text_time":
        pooled = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        conditions = [{"added_cond_kwargs": {"text_embeds": noise(pooled), "time_ids": noise(6)}}]
    small = max(_SIDE, 2 ** len(config.get("block_out_channels", ())))
    for side in dict.fromkeys((small, setting("sample_size"))):
        for condition in conditions:
            sample = {accepted[0]: noise(config.get("in_channels"), side, side)}
            given = sample | needed | condition
            yield {name: value for name, value in given.items() if name in accepted and value is not None}
