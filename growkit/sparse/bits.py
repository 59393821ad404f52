"""Floats seen as integers, and masks packed to one bit an entry.

Masking with integer operations is exact whatever the floats hold: a NaN times zero is a NaN, and a
negative zero plus zero loses its sign, but their bits do neither. Magnitudes compare as integers too.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from growkit.errors import CheckpointError

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same memory, outside autograd."""
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def pack(mask: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.packbits(mask.cpu().flatten().numpy()))


def unpack(packed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    if packed.dtype != torch.uint8 or packed.shape != ((count + 7) // 8,):
        raise CheckpointError(f"a stored mask of {packed.numel()} bytes does not fit the shape {list(shape)}")
    return torch.from_numpy(np.unpackbits(packed.cpu().numpy(), count=count)).bool().view(tuple(shape))
