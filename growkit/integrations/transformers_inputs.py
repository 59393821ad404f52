"""Example inputs for a transformers model, from its config and the arguments of its forward pass."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

_TOKENS = 7


def _setting(config: Any, name: str, default: Any, *parts: str) -> Any:
    owners = [*(getattr(config, part, None) for part in parts), config]
    return next((value for owner in owners if (value := getattr(owner, name, None)) is not None), default)


def inputs_for(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """The main input alone; for a model with several kinds of input, all of them first."""
    config, generator = model.config, torch.Generator().manual_seed(0)

    def token_ids() -> torch.Tensor:
        vocabulary = _setting(config, "vocab_size", 2, "text_config", "decoder")
        ids = torch.randint(
            min(vocabulary // 2, 10), min(vocabulary, 1000), (1, _TOKENS), generator=generator
        )
        end = _setting(config, "eos_token_id", None, "text_config", "decoder")
        if isinstance(end, int) and 0 <= end < vocabulary:
            ids[0, -1] = end  # Classifiers on a decoder read the state at this token.
        return ids

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=generator)

    def pixels() -> torch.Tensor:
        size = _setting(config, "image_size", 224, "vision_config", "encoder")
        frames = [count] if (count := getattr(config, "num_frames", None)) else []
        sides = [size, size] if isinstance(size, int) else size
        return noise(*frames, _setting(config, "num_channels", 3, "vision_config", "encoder"), *sides)

    def spectrogram() -> torch.Tensor:
        return noise(_setting(config, "num_mel_bins", 80), 2 * _setting(config, "max_source_positions", 50))

    def sound() -> torch.Tensor:
        return (
            noise(config.max_length, config.num_mel_bins) if hasattr(config, "num_mel_bins") else noise(4000)
        )

    makers = {
        "input_ids": token_ids,
        "pixel_values": pixels,
        "input_features": spectrogram,
        "input_values": sound,
    }
    accepted = inspect.signature(model.forward).parameters
    decoder = {}
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        decoder["decoder_input_ids"] = token_ids()
    names = sorted(
        (name for name in makers if name in accepted), key=lambda name: name != model.main_input_name
    )
    for chosen in [names, names[:1]][: len(names)]:
        yield {name: makers[name]() for name in chosen} | decoder
