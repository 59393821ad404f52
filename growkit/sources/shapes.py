"""Refuse a growth from the source's config alone, before any weight is read or downloaded."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from growkit.errors import Attempt, UnreachableError
from growkit.integrations import targets, transformers
from growkit.sources.examples import example_for
from growkit.steps import Step
from growkit.trace.example import Examples
from growkit.trace.tensors import swap_tensors


def refuse_early(source: str, steps: Sequence[Step]) -> None:
    """Let the first step check a stand-in. Any other failure of that says nothing about the real model."""
    if steps[0].has_check and (model := _stand_in(source)):
        with Attempt("checking a stand-in for the source", passing=UnreachableError):
            steps[0].check(model, Examples.of(example_for(model)))


def _stand_in(source: str) -> nn.Module | None:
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
            constant = torch.full((), 0.01)
            swap_tensors(model, {name: constant.expand(p.shape) for name, p in model.named_parameters()})
            return model
    return None
