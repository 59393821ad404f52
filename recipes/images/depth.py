"""Bring images of more than 8 bits down to bytes. Instruments use any part of a type's range."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from growkit.recipes.images.items import Source, opened
from PIL import Image

from growkit.errors import Attempt

Levels = tuple[float, float]
# The largest values of floats, and of 8, 10, 12, 14 and 16 bits.
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_SAMPLED_FILES = 200


def deep_values(file: Any, path: Source) -> np.ndarray | None:
    """The values of an opened file that has more than 8 bits, and None for any other."""
    if file.mode.startswith(("I", "F")):
        return np.asarray(file, np.float32)
    if not isinstance(path, Path) or not re.search(r"'RGB;16[BLN]'", repr(file.tile)):
        return None
    # Of 16-bit colour Pillow keeps the high bytes. In the other byte order, those are the low ones.
    swapped = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    with Image.open(path) as again:
        again.tile = [
            type(tile)(
                *tile[:3], swapped[raw] if isinstance(raw := tile[3], str) else (swapped[raw[0]], *raw[1:])
            )
            for tile in file.tile
        ]
        return np.asarray(file, np.float32) * 256 + np.asarray(again, np.float32)


def _extremes(values: np.ndarray) -> Levels:
    """The darkest and the brightest value, apart from a few dead or hot pixels."""
    finite = values[np.isfinite(values)]
    sample = finite[:: len(finite) // 100_000 + 1] if len(finite) else [0.0]
    return float(np.quantile(sample, 0.001, method="lower")), float(
        np.quantile(sample, 0.999, method="higher")
    )


def levels_in(paths: Sequence[Source]) -> Levels | Literal["image"]:
    """One range for the deep images among these, so that a brighter image stays brighter."""
    found: list[float] = []
    for path in paths[:: len(paths) // _SAMPLED_FILES + 1]:
        with Attempt(f"reading {path}"), opened(path) as file:
            if (values := deep_values(file, path)) is not None:
                found += _extremes(values)
    return (min(found), max(found)) if len(set(found)) > 1 else "image"


def as_bytes(values: np.ndarray, levels: Levels | Literal["image"]) -> np.ndarray:
    """Map `levels` to 0 and 255. An image that this would blank takes the usual scale that holds it."""
    darkest, brightest = _extremes(values)
    low, high = (0, 0) if isinstance(levels, str) else levels
    # A plain image may lie anywhere in the range; any other has to keep some contrast in it.
    contrast = min(brightest, high) - max(darkest, low)
    if high <= low or contrast < max((high - low) / 255 * (brightest > darkest), (brightest - darkest) / 2):
        low, high = 0, next((scale for scale in _FULL_SCALES if brightest <= scale), 0)
        if brightest > darkest and (darkest < 0 or not high / 16 <= brightest - darkest <= high):
            low, high = darkest, brightest
    scaled = np.nan_to_num((values - low) / (high - low or 1), posinf=1, neginf=0)
    return (scaled.clip(0, 1) * 255).round().astype(np.uint8)
