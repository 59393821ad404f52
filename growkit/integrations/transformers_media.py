"""Images, videos and sound in the forms that transformers models take beside text.

No family is known by name. Each function yields the forms that fit the arguments of `forward`, the
smallest first, and the caller keeps the first on which the model runs.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Inputs = dict[str, torch.Tensor]


class Medium(NamedTuple):
    """A kind of input beside text."""

    name: str
    # Words in the names of the arguments that take it, and of the submodule that reads it (its tower).
    argument_words: tuple[str, ...]
    tower_words: tuple[str, ...]
    # The word in the config's name for the token that stands for it in the text.
    token: str
    forms: Callable[[Any, set[str]], Iterator[Inputs]]


def _setting(config: Any, part: str, *names: str, default: Any = None) -> Any:
    """The first of these settings that the tower's config or the model's has."""
    owners = [getattr(config, part, None), getattr(getattr(config, "encoder", None), part, None), config]
    values = (getattr(owner, name, None) for owner in owners for name in names)
    found = next((value for value in values if value is not None), default)
    return found[-1] if isinstance(found, list | tuple) else found


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.long)


def _patches(config: Any, accepted: set[str], name: str, kind: str) -> Iterator[Inputs]:
    """A picture that is cut into patches already, with the grid in which they lie."""
    patch = _setting(config, "vision_config", "patch_size", default=16)
    channels = _setting(config, "vision_config", "num_channels", "in_channels", default=3)
    frames = _setting(config, "vision_config", "temporal_patch_size", default=1)
    merged = ("spatial_merge_size", "pooling_kernel_size", "downsample_factor", "merge_size")
    side = 2 * _setting(config, "vision_config", *merged, default=2)
    count, flat = side * side, channels * patch * patch
    if f"{kind}_grid_thw" in accepted:
        grid = {f"{kind}_grid_thw": torch.tensor([[1, side, side]]), f"{kind}_merge_sizes": _ones(1)}
        for shape in dict.fromkeys([(frames * flat,), (flat,), (channels, patch, patch)]):
            yield {name: _noise(count, *shape)} | grid
    if f"{kind}_position_ids" in accepted:
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        for batch in ((1,), (1, 1)):
            positions = {f"{kind}_position_ids": places.view(*batch, count, 2)}
            yield {name: _noise(*batch, count, flat).sigmoid()} | positions
    if "spatial_shapes" in accepted:
        grid = {"spatial_shapes": torch.tensor([[side, side]]), "pixel_attention_mask": _ones(1, count)}
        yield {name: _noise(1, count, flat)} | grid
    if "image_patches" in accepted:
        yield {"image_patches": _noise(1, count, flat)}


def _pictures(config: Any) -> Iterator[torch.Tensor]:
    """A small one, for towers that take any size, and one of the size that the config states."""
    small = 4 * _setting(config, "vision_config", "patch_size", default=16)
    stated = _setting(config, "vision_config", "image_size", default=224)
    channels = _setting(config, "vision_config", "num_channels", default=3)
    for side in dict.fromkeys([min(small, stated), stated]):
        yield _noise(1, channels, side, side)


def _images(config: Any, accepted: set[str]) -> Iterator[Inputs]:
    name = next((n for n in ("pixel_values_images", "image_pixel_values") if n in accepted), "pixel_values")
    yield from _patches(config, accepted, name, "image")
    for picture in _pictures(config):
        side, size = picture.shape[-1], torch.tensor([picture.shape[-2:]])
        if "aspect_ratio_ids" in accepted:
            tiles = _setting(config, "vision_config", "max_num_tiles", default=1)
            ratio = {"aspect_ratio_ids": _ones(1, 1), "aspect_ratio_mask": _ones(1, 1, tiles)}
            yield {name: _noise(1, 1, tiles, *picture.shape[1:])} | ratio
        elif grids := getattr(config, "image_grid_pinpoints", None):
            # The whole picture, and then its tiles.
            grid = min(grids, key=math.prod)
            tiles = 1 + math.prod(grid) // side**2
            yield {name: _noise(1, tiles, *picture.shape[1:]), "image_sizes": torch.tensor([grid])}
        else:
            sharp = _setting(config, "high_res_vision_config", "image_size", default=1)
            beside = {"image_sizes": size, "high_res_pixel_values": _noise(1, 3, sharp, sharp)}
            yield {name: picture} | beside
            yield {name: picture, "high_res_pixel_values": beside["high_res_pixel_values"]}
            yield {name: picture[None]} | beside
            patches = side // _setting(config, "vision_config", "patch_size", default=16)
            mask = {"image_attention_mask": _ones(1, 2, patches, patches)}
            yield {name: _noise(1, 2, *picture.shape[1:])} | beside | mask


def _videos(config: Any, accepted: set[str]) -> Iterator[Inputs]:
    one_frame = {"num_frames_per_video": _ones(1), "video_second_per_grid": _ones(1)}
    yield from (form | one_frame for form in _patches(config, accepted, "pixel_values_videos", "video"))
    for picture in _pictures(config):
        yield {"pixel_values_videos": picture[None]}


def _sounds(config: Any, accepted: set[str]) -> Iterator[Inputs]:
    bin_names = ("num_mel_bins", "input_feat_size", "feature_size", "input_dim", "input_size")
    # Where the config does not say, the usual numbers of mel bins are tried.
    stated = _setting(config, "audio_config", *bin_names) or _setting(config, "encoder_config", *bin_names)
    frames = 2 * _setting(config, "audio_config", "max_source_positions", "n_window", default=32)
    masks = ("input_features_mask", "feature_attention_mask", "audio_attention_mask")
    for name in accepted & {"input_features", "audio_input_features"}:
        for bins in [stated] if stated else [128, 80]:
            for features in (_noise(1, bins, frames), _noise(1, frames, bins)):
                yield {name: features} | dict.fromkeys(masks, _ones(1, frames).bool())
                yield {name: features}
    for wave in (_noise(1, 4000), _noise(1, 1, 4000)) if "input_values" in accepted else ():
        yield {"input_values": wave, "padding_mask": _ones(1, 4000), "input_values_mask": _ones(1, 4000)}


_SEEING = ("vision", "visual", "image", "img", "vqmodel")
IMAGE = Medium("an image", ("pixel", "image", "images", "img", "patches"), _SEEING, "image", _images)
VIDEO = Medium("a video", ("videos",), _SEEING, "video", _videos)
SOUND = Medium(
    "sound", ("audio", "input_features", "input_values"), ("audio", "speech", "acoustic"), "audio", _sounds
)


def _token(config: Any, name: str) -> int | None:
    keys = (f"{name}_token_id", f"{name}_token_index")
    found = (_setting(config, part, *keys) for part in ("vision_config", "audio_config"))
    return next((token for token in found if type(token) is int), None)


def text_width(model: Any) -> int:
    """The width to which a tower's features are projected."""
    return model.get_input_embeddings().weight.shape[-1]


def forms_of(model: Any, medium: Medium) -> Iterator[Inputs]:
    return medium.forms(model.config, set(inspect.signature(model.forward).parameters))


def with_text(model: Any, medium: Medium, inputs: Inputs, count: int) -> Inputs:
    """Add a short prompt, with `count` placeholder tokens where the model's config has such a token."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = [_token(config, name) for name in (medium.token, "vision_start", "vision_end", "image", "video")]
    placeholder, start, end, *_ = tokens
    words = [token for token in range(3, 16) if token not in tokens][:5]
    if "image_embeds_position_mask" in accepted:
        placeholder = 1
    middle = [placeholder] * count if medium is SOUND else [start, *[placeholder] * count, end]
    ids = torch.tensor([[token for token in (*words[:2], *middle, *words[2:]) if token is not None]])
    is_placeholder = (ids == (-1 if placeholder is None else placeholder)).long()
    text = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": is_placeholder * {"image": 1, "video": 2}.get(medium.token, 0),
        "image_embeds_position_mask": is_placeholder,
        "image_attention_mask": torch.ones_like(ids)[..., None],
        "qformer_input_ids": torch.tensor([words]),
    }
    text |= {"audio_embed_sizes": torch.tensor([count])} if medium is SOUND else {}
    if getattr(config, "is_encoder_decoder", False):
        text["decoder_input_ids"] = torch.tensor([words])
    return {name: tensor for name, tensor in (text | inputs).items() if name in accepted}
