"""Read an image file as people have them: any format and mode, turned as the camera says."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from growkit.recipes.errors import DataError
from growkit.recipes.images import depth
from growkit.recipes.images.items import Source, opened
from growkit.recipes.images.preprocessing import Preprocessing
from PIL import Image, ImageOps

from growkit.errors import Attempt, refusing
from growkit.limits import free_memory, is_out_of_memory


def read_images(
    paths: Sequence[Source], preprocessing: Preprocessing, skipped: dict[str, str] | None = None
) -> tuple[torch.Tensor, list[int]]:
    """Read files in parallel. Returns N×3×S×S bytes, and which of the paths those are.

    An unreadable file is refused or, with `skipped`, entered there with its cause.
    """
    side = preprocessing.size
    if (needed := len(paths) * 3 * side**2) > 1e8 and needed > (free := free_memory()):
        raise DataError(
            f"{len(paths):,} images of side {side} take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of "
            "memory is free; lower image_size"
        )
    images = np.empty((len(paths), 3, side, side), np.uint8)

    def read(index: int) -> bool:
        try:
            images[index] = read_image(paths[index], preprocessing).transpose(2, 0, 1)
        except DataError as error:
            if skipped is None or is_out_of_memory(error):
                raise
            skipped[str(paths[index])] = str(error)
            return False
        return True

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        rows = [index for index, is_read in enumerate(pool.map(read, range(len(paths)))) if is_read]
    return torch.from_numpy(images if len(rows) == len(paths) else images[rows]), rows


def read_image(path: Source, preprocessing: Preprocessing) -> np.ndarray:
    """Read one file as S×S×3 bytes. An image of that size is taken as it is."""
    # Pillow's decoders raise many kinds of error on a damaged file.
    with refusing(DataError, f"can't read the image {path}"), opened(path) as file:
        # JPEG can be decoded at a fraction of its size, which is several times faster.
        file.draft(None, (math.ceil(2 * preprocessing.size / preprocessing.crop),) * 2)
        image = _in_8_bits(file, path, preprocessing)
        # A picture is sound though its EXIF is not.
        with Attempt(f"turning {path} as its EXIF says"):
            if image is not file:
                image.info["exif"] = file.getexif().tobytes()
            image = ImageOps.exif_transpose(image)
        # Converting would show the colours that lie hidden under transparency.
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(fit(image.convert("RGB"), preprocessing))


def _in_8_bits(file: Image.Image, path: Source, preprocessing: Preprocessing) -> Image.Image:
    """Decode the file. Pillow would clip a deep image at 255."""
    if preprocessing.levels != "type":
        if (values := depth.deep_values(file, path)) is not None:
            return Image.fromarray(depth.as_bytes(values, preprocessing.levels))
    elif file.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(file, np.float32))
        scaled = (values * 255 if file.mode == "F" else values // 257).round().clip(0, 255).astype(np.uint8)
        is_blanked = scaled.min() == scaled.max() and values.min() < values.max()
        return Image.fromarray(depth.as_bytes(values, "image") if is_blanked else scaled)
    file.load()
    return file


def fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Cut out the central square at the model's size. No border is lost for the rest to be enlarged."""
    size = preprocessing.size
    sides = image.size if preprocessing.squeeze else (min(image.size),) * 2
    width, height = (max(round(side * preprocessing.crop), min(side, size)) for side in sides)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    return image.resize((size, size), resample, (left, top, left + width, top + height))
