"""Give a folder the config that timm or diffusers loads it by. Its weights file keeps growkit's metadata."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.errors import Attempt
from growkit.integrations import diffusers, timm
from growkit.integrations.libraries import optional
from growkit.integrations.transformers_folders import runs_own_code
from growkit.settings.solver import solve_arguments
from growkit.sources.pretrained import is_the_same


def has_stock_folder(model: nn.Module) -> bool:
    return diffusers.is_model(model) or timm.name_of(model) is not None


def stock_loader(model: Any, folder: Path) -> str:
    if timm.name_of(model):
        return f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"
    if runs_own_code(model):
        autos = [
            auto for auto, name in model.config.auto_map.items() if name.endswith(f".{type(model).__name__}")
        ]
        return (
            f"{autos[-1] if autos else 'AutoModel'}.from_pretrained({str(folder)!r}, trust_remote_code=True)"
        )
    return f"{type(model).__name__}.from_pretrained({str(folder)!r})"


def make_stock(model: nn.Module, weights: Path) -> bool:
    """Say if the library rebuilds this model from the folder of `weights`. If not, nothing changes."""
    is_timm, folder = not diffusers.is_model(model), weights.parent
    renamed = weights.rename(folder / ("model.safetensors" if is_timm else diffusers.WEIGHTS))
    with torch.random.fork_rng([]), Attempt("loading the folder with its library"):
        if is_the_same(model, (_through_timm if is_timm else _through_diffusers)(model, folder).eval()):
            return True
    renamed.rename(weights)
    (folder / "config.json").unlink(missing_ok=True)
    return False


def _through_timm(model: nn.Module, folder: Path) -> nn.Module:
    name, options = str(timm.name_of(model)), timm.options_of(model)
    with torch.device("meta"):
        given = timm.constructor_arguments(type(model), name, options)
    changes = solve_arguments(model, lambda changes: timm.build(name, options | changes), given)
    timm.write_config(model, folder, options | changes)
    rebuilt = optional("timm").create_model(f"local-dir:{folder}", pretrained=True)
    return rebuilt.to(next(model.parameters()).dtype)


def _through_diffusers(model: Any, folder: Path) -> nn.Module:
    kind, given = type(model), diffusers.public(model.config)
    changes = solve_arguments(model, lambda changes: kind.from_config(given | changes), given)
    diffusers.write_config(model, folder, changes)
    return kind.from_pretrained(folder, torch_dtype=model.dtype, local_files_only=True)
