"""A transformers model from its config alone, before any weight is read or downloaded."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from growkit.errors import Attempt, UnreachableError
from growkit.integrations import targets, transformers
from growkit.sources.examples import example_for
from growkit.steps import Step
from growkit.trace.example import Examples
from growkit.trace.lazy import LazyTensor
from growkit.trace.tensors import count_parameters, swap_tensors

# From this many parameters on, a dry run reads no weight.
_LARGE = 10**9
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")


def refuse_early(source: str, steps: Sequence[Step]) -> None:
    """Let the first step check a stand-in. Any other failure of that says nothing about the real model."""
    if steps[0].has_check and (model := _stand_in(source, torch.float32)):
        with Attempt("checking a stand-in for the source", passing=UnreachableError):
            steps[0].check(model, Examples.of(example_for(model)))


def stand_in_for_dry_run(source: str) -> nn.Module | None:
    """Return a model without weights, if the source has none, or too many to read for a dry run."""
    if not (model := _stand_in(source)):
        return None
    path = Path(source)
    is_bare = path.is_dir() and not any(file.suffix in _WEIGHT_SUFFIXES for file in path.rglob("*"))
    if not (is_bare or path.is_file() or count_parameters(model) >= _LARGE):
        return None
    large = {name: p for name, p in model.named_parameters() if p.ndim > 1}
    swap_tensors(model, {n: LazyTensor.of(p.shape, p.dtype, p.device, p.detach) for n, p in large.items()})
    return model


def _stand_in(source: str, dtype: torch.dtype | None = None) -> nn.Module | None:
    """Build the model of a folder's or hub id's config.json, with constant weights that take no memory."""
    with Attempt("building the source without its weights"), transformers.quietly():
        if (
            (settings := targets.config_at(source))
            and "model_type" in settings
            and "auto_map" not in settings
        ):
            kind, config = transformers.class_and_config(settings, Path(source))
            with transformers.offline(), targets.without_weights():
                model: nn.Module = kind(config).eval()
            constant = torch.full((), 0.01, dtype=dtype or config.dtype)
            swap_tensors(model, {name: constant.expand(p.shape) for name, p in model.named_parameters()})
            return model
    return None
