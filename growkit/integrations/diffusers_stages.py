"""The stages of diffusers' U-Nets and autoencoders, whose depths are all one setting: `layers_per_block`.

A stage on the way down keeps the result of each of its ResNet blocks, and one on the way up joins one of
those to each of its own. So a new last block on the way down goes with a new second one on the way up,
which drops what is joined to it.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from growkit.integrations.diffusers import is_model, public

SETTING = "_internal_dict.layers_per_block"
_LIST = re.compile(r"(.*\.)?(down|up)_blocks\.\d+\.(resnets|attentions)")
# The last layer of a branch: in a ResNet block, a transformer, and a plain attention.
_LAST = re.compile(r"(conv2|proj_out|to_out\.0)\.(weight|bias)")


def stage_lists(model: Any) -> Iterator[tuple[str, int]]:
    """Yield the lists whose length the setting gives, each with the position that new blocks follow."""
    has_setting = is_model(model) and "layers_per_block" in model.config
    for path, module in model.named_modules() if has_setting else ():
        if (match := _LIST.fullmatch(path)) and isinstance(module, nn.ModuleList) and len(module):
            yield path, len(module) - 1 if match[2] == "down" else 0


def deeper_setting(model: Any, count: int) -> tuple[Any, Any]:
    """Return the setting, and its value with `count` more blocks in each stage."""
    old = model.config["layers_per_block"]
    return old, old + count if isinstance(old, int) else [depth + count for depth in old]


def silencing(block: nn.Module) -> list[str]:
    """Name the parameters that are zero in a block that returns its input."""
    return [name for name, _ in block.named_parameters() if _LAST.fullmatch(name)]


def is_resnet(path: str) -> bool:
    return path.rpartition(".")[0].endswith("resnets")


def empty_model(model: Any) -> nn.Module:
    """Build the model that the config describes, without weights."""
    with torch.device("meta"), torch.random.fork_rng([]):
        return type(model).from_config(public(model.config))


def shortcut(name: str, shape: torch.Size) -> torch.Tensor | None:
    """The value of a tensor of a shortcut that passes the first channels on; None for any other tensor."""
    if name == "conv_shortcut.weight":
        return torch.eye(*shape[:2]).view(shape)
    return torch.zeros(shape) if name == "conv_shortcut.bias" else None
