"""The labelled images of one lesson, which are read a few at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Examples(NamedTuple):
    labels: torch.Tensor
    # A hash of each image.
    keys: torch.Tensor
    # From rows to the model's inputs, and the rows that those are: an unreadable image is left out.
    read: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
