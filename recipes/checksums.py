"""Checksums that tell whether data or weights are the same as before."""

import hashlib
import zlib
from collections.abc import Iterable

import torch


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """The CRC-32 of the tensors' bytes."""
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, total)
    return total


def key_of(data: bytes) -> int:
    """The first 8 bytes of the SHA-256, which identify an image or its file."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def image_keys(images: torch.Tensor) -> list[int]:
    return [key_of(image.tobytes()) for image in images.numpy()]
