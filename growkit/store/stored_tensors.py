"""Tensors that stay in a safetensors file until they are used."""

import json
import mmap
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy
import torch
from safetensors import safe_open

_BLOCK = 4096


@dataclass(frozen=True)
class StoredTensor:
    """Call it for the values: a view of the file, whose pages leave memory with it."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Where its bytes are in the file.
    start: int
    size: int

    def __call__(self) -> torch.Tensor:
        # safetensors would parse the whole header again for each tensor.
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        margin = self.start % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), margin + self.size, access=mmap.ACCESS_COPY, offset=self.start - margin
            )
        return torch.frombuffer(pages, dtype=self.dtype, offset=margin).view(self.shape)

    def append_to(self, target: BinaryIO) -> None:
        """Have the kernel copy the bytes, which some file systems do by sharing them. Else write them."""
        offset, done = target.tell(), 0
        try:
            with self.file.open("rb") as source:
                files = source.fileno(), target.fileno()
                while done < self.size and (
                    count := os.copy_file_range(*files, self.size - done, self.start + done, offset + done)
                ):
                    done += count
        except (AttributeError, OSError):
            pass  # Only Linux has it, and only within one file system.
        target.seek(offset + done)
        if done < self.size:
            target.write(bytes_of(self())[done:].data)


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    """List the tensors of a file that safetensors has been seen to open."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length))
    spans = {key: entry["data_offsets"] for key, entry in header.items() if key != "__metadata__"}
    with safe_open(file, "pt") as tensors:
        views = {key: tensors.get_tensor(key) for key in spans}
    return {
        key: StoredTensor(file, tuple(views[key].shape), views[key].dtype, 8 + length + start, end - start)
        for key, (start, end) in spans.items()
    }


def bytes_of(tensor: torch.Tensor) -> numpy.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def checksum(tensor: torch.Tensor) -> int:
    """Return the CRC of the sums of the tensor's blocks of bytes, which is as quick as reading them."""
    data = bytes_of(tensor)
    whole = len(data) // _BLOCK * _BLOCK
    sums = data[:whole].view(numpy.uint64).reshape(-1, _BLOCK // 8).sum(1)
    return zlib.crc32(data[whole:].tobytes(), zlib.crc32(sums.tobytes()))
