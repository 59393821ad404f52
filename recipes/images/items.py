"""Images that are not files: PIL images, tensors, arrays, and the items of a Dataset."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from growkit.recipes.checksums import key_of
from growkit.recipes.errors import ConfigError
from PIL import Image


@dataclass(frozen=True)
class Item:
    """An image that is fetched when it is read, so that a large Dataset need not fit in memory."""

    name: str
    fetch: Callable[[], Any]

    def __str__(self) -> str:
        return self.name


Source = Path | Item
# Images are read in parallel, and a Dataset need not allow that.
_FETCHING = threading.Lock()


def source_of(thing: Any, name: str, fetch: Callable[[], Any] | None = None) -> Source:
    return Path(thing) if isinstance(thing, str | os.PathLike) else Item(name, fetch or (lambda: thing))


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The image, which for a file is not decoded yet."""
    if isinstance(source, Item):
        with _FETCHING:
            image = as_image(source.fetch()).copy()
        yield image
    else:
        # Given a path, Pillow garbles a TIFF that is turned.
        with open(source, "rb") as stream, Image.open(stream) as file:
            yield file


def as_image(thing: Any) -> Image.Image:
    """A PIL image of a C×H×W tensor or an H×W×C array, with bytes or with floats from 0 to 1."""
    if isinstance(thing, Image.Image):
        return thing
    if not isinstance(thing, torch.Tensor | np.ndarray):
        raise ConfigError(
            f"an image is a path, a PIL image, a tensor or an array, not {type(thing).__name__}"
        )
    values = thing.detach().cpu() if isinstance(thing, torch.Tensor) else torch.tensor(thing.copy())
    values = values.movedim(0, -1) if isinstance(thing, torch.Tensor) and values.ndim == 3 else values
    if values.ndim not in (2, 3) or values.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ConfigError(
            f"an image is a C×H×W tensor or an H×W×C array, and this has the shape {list(thing.shape)}"
        )
    if values.is_floating_point() and values.min() > -0.001 and values.max() < 1.001:
        values = (values.float() * 255).round().clamp(0, 255).byte()
    if values.dtype != torch.uint8:
        raise ConfigError(
            "an image has bytes, or floats from 0 to 1; leave out Normalize, which growkit applies"
        )
    return Image.fromarray((values.squeeze(2) if values.ndim == 3 else values).numpy())


def image_key(thing: Any) -> int:
    image = as_image(thing)
    return key_of(repr((image.size, image.mode, image.getpalette())).encode() + image.tobytes())
