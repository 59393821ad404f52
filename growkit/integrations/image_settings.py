"""How timm, torchvision and transformers prepare an image for a model, as fields of `Preprocessing`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from growkit.integrations.libraries import optional

Settings = dict[str, Any]


def of_timm(model: Any) -> Settings:
    """From `pretrained_cfg`, except for a model that was built for another size than that states."""
    stated = dict(model.pretrained_cfg)
    channels, size, _ = stated.get("input_size", (3, 224, 224))
    built = getattr(getattr(model, "patch_embed", None), "img_size", None)
    built = built or vars(model).get("_model_args", {}).get("img_size") or size
    found = {key: stated[key] for key in ("mean", "std", "interpolation") if key in stated}
    if getattr(model, "in_chans", channels) == 1:
        found = {"mean": (0.449,), "std": (0.226,)} | found
        found |= {key: (float(np.mean(found[key])),) for key in ("mean", "std")}
    crop, squeeze = min(stated.get("crop_pct") or 0.875, 1), stated.get("crop_mode") == "squash"
    return {"size": built if isinstance(built, int) else built[0], "crop": crop, "squeeze": squeeze, **found}


def of_torchvision(name: str) -> Settings | None:
    """Those of the architecture's default weights."""
    weights = getattr(optional("torchvision.models").get_model_weights(name), "DEFAULT", None)
    transform: Any = weights and weights.transforms()
    if not hasattr(transform, "crop_size"):
        return None
    size, crop = transform.crop_size[0], min(transform.crop_size[0] / transform.resize_size[0], 1)
    colours = {"mean": transform.mean, "std": transform.std}
    return {"size": size, "crop": crop, "interpolation": transform.interpolation.value, **colours}


def has_processor(folder: Path) -> bool:
    """A processor for images and text keeps its image settings inside processor_config.json."""
    combined = folder / "processor_config.json"
    is_inside = combined.is_file() and b'"image_processor"' in combined.read_bytes()
    return is_inside or (folder / "preprocessor_config.json").is_file()


def of_processor(folder: Path) -> Settings:
    """Processors crop, rescale and reorder in many ways, so the settings are read off what one does."""
    kind = optional("transformers").AutoImageProcessor
    processor = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)

    def processed(image: Image.Image) -> Any:
        pixels = processor(images=image.convert("RGB"), return_tensors="pt")["pixel_values"].double()
        return pixels.reshape(-1, *pixels.shape[-3:])[0]

    def share_kept(width: int, height: int) -> float:
        """The share of a ramp's width that is left, from its slope in the middle of the result."""
        ramp = processed(
            Image.linear_gradient("L").rotate(90).resize((width, height), Image.Resampling.BILINEAR)
        )
        row = ((ramp[0, ramp.shape[1] // 2] - black[0]) * std[0]).numpy()
        middle = np.arange(len(row) // 8, len(row) - len(row) // 8)
        return abs(np.polyfit(middle, row[middle], 1)[0]) * len(row) * 255 / 256

    plain = [processed(Image.new("RGB", (256, 256), colour)) for colour in ("black", "white", "red")]
    black, white, red = (pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] for pixels in plain)
    std, resample = 1 / (white - black), getattr(processor, "resample", None)
    value, crop = getattr(resample, "value", 2 if resample is None else resample), share_kept(1024, 1024)
    size = plain[0].shape[-1]
    return {
        "size": size,
        "mean": (-black * std).round(decimals=5).tolist(),
        "std": std.round(decimals=5).tolist(),
        "interpolation": value if isinstance(value, str) else Image.Resampling(value).name.lower(),
        # The processor resizes to whole pixels before it crops.
        "crop": min(size / round(size / crop), 1),
        # Of an image twice as wide, a square would keep half as much.
        "squeeze": bool(share_kept(2048, 1024) > 0.75 * crop),
        "bgr": len(red) == 3 and bool(red[0] == black[0]),
    }
