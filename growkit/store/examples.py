"""Example inputs for a model that came from a file."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from growkit.analysis import has_config
from growkit.errors import RequestError
from growkit.history import History, InputSpec, history_of, make_inputs
from growkit.trace.borrow import borrowed
from growkit.trace.example import Example
from growkit.verify import promote, widen_example

_TOKENS = 7


def example_for(model: nn.Module, shapes: Sequence[Sequence[int]] = ()) -> Example:
    """Inputs of the given shapes, or else those that the model was grown with, or else a guess."""
    history = history_of(model) or History()
    if shapes:
        candidates = list(_of_shapes(model, shapes))
    elif has_config(model):
        candidates = list(_for_transformers(model))
    elif history.inputs:
        candidates = [make_inputs(history.inputs)]
        for step in history.steps:
            candidates = [widen_example(candidates[0], step)]
    else:
        candidates = list(_guesses(model))
    weight = next(model.parameters(), torch.empty(0))
    candidates = [c.to(weight.dtype).map(lambda tensor: tensor.to(weight.device)) for c in candidates]
    chosen = candidates[0] if len(candidates) == 1 else next((c for c in candidates if _runs(model, c)), None)
    if chosen is None and not shapes:
        raise RequestError("can't tell what input this model takes; give --input-shape, such as 1,3,224,224")
    return chosen or candidates[0]


def _runs(model: nn.Module, example: Example) -> bool:
    with borrowed(model):
        try:
            promote(model, example).run(model)
        except Exception:
            return False
    return True


def _of_shapes(model: nn.Module, shapes: Sequence[Sequence[int]]) -> Iterator[Example]:
    takes_ids = any(isinstance(module, nn.Embedding) for module in model.modules())
    if has_config(model):
        example = next(_for_transformers(model), Example((), {}))
        specs = [
            InputSpec(name, list(shape), tensor.is_floating_point())
            for (name, tensor), shape in zip(example.kwargs.items(), shapes, strict=False)
        ]
        if len(specs) == len(shapes):
            yield Example((), example.kwargs | make_inputs(specs).kwargs)
            return
    for is_float in (True, False) if takes_ids else (True,):
        yield make_inputs([InputSpec(None, list(shape), is_float) for shape in shapes])


def _guesses(model: Any) -> Iterator[Example]:
    first: Any = next(
        (m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))), None
    )
    convolution = next((m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd)), None)
    shapes: list[list[int]] = []
    if settings := vars(model).get("pretrained_cfg"):
        channels, *sides = settings["input_size"]
        sides = getattr(getattr(model, "patch_embed", None), "img_size", None) or sides
        shapes = [[1, getattr(model, "in_chans", channels), *sides]]
    elif type(model).__module__.startswith("torchvision.") and convolution:
        frames = [16] * (len(convolution.kernel_size) - 2)
        side = getattr(model, "image_size", 299 if hasattr(model, "AuxLogits") else 224)
        shapes = [[1, convolution.in_channels, *frames, side, side]]
    elif isinstance(first, nn.Embedding):
        yield make_inputs([InputSpec(None, [2, _TOKENS], is_float=False)])
    elif isinstance(first, nn.RNNBase):
        shapes = [[2, _TOKENS, first.input_size]]
    elif isinstance(first, nn.Linear):
        shapes = [[2, first.in_features], [2, _TOKENS, first.in_features]]
    elif convolution:
        shapes = [
            [2, convolution.in_channels, *[side] * len(convolution.kernel_size)] for side in (32, 28, 64)
        ]
        shapes += [[1, convolution.in_channels, 224, 224]] * (len(convolution.kernel_size) == 2)
    yield from (make_inputs([InputSpec(None, shape, is_float=True)]) for shape in shapes)


def _setting(config: Any, name: str, default: Any, *parts: str) -> Any:
    owners = [*(getattr(config, part, None) for part in parts), config]
    return next((value for owner in owners if (value := getattr(owner, name, None)) is not None), default)


def _for_transformers(model: Any) -> Iterator[Example]:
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
        yield Example((), {name: makers[name]() for name in chosen} | decoder)
