"""transformers families that take images or sound beside text, tiny and random.

growkit gets an example of text alone, where the model runs on that. The grown model is saved and opened
again, and then compared with the original on images, videos and sound.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sweep
import torch
import transformers
from checks import idle_blocks, output_difference, randomise

import growkit
from growkit.sources.examples import example_for
from growkit.trace.example import Example
from growkit.trace.towers import examples_with, find_towers

FAMILIES = """
    Aria AudioFlamingo3 AyaVision Blip Blip2 Cohere2Vision DeepseekVL FuyuForCausalLM Gemma3 Gemma4
    GitForCausalLM Glm4v GlmAsr GotOcr2 GraniteSpeech Idefics2 Idefics3 InstructBlip InternVL Janus Kosmos2
    Lfm2Vl Llama4 Llava LlavaNext LlavaNextVideo LlavaOnevision Mistral3 Mllama PaliGemma Qwen2Audio Qwen2VL
    Qwen2_5_VL Qwen2_5OmniThinker Qwen3VL Qwen3_5 SmolVLM VideoLlava VipLlava Voxtral CLIPModel SiglipModel
""".split()  # noqa: SIM905
# Each setting of a config, or of one inside it, takes the value of the first pattern that its name matches.
TINY = {
    "vocab_size": 96,
    "num_key_value_heads": 2,
    r"(num|encoder)(_attention)?_heads|attention_heads": 4,
    "(global_)?head_dim|dim_head": 8,
    r"(moe_)?intermediate_size(_mlp)?|(encoder_)?ffn_dim|mlp_dim|projector_hidden_size": 48,
    r"(out_|encoder_)?hidden_size|d_model|(word_)?embed(_proj)?_dim": 32,
    "projection_(dim|size)|output_dim|hidden_dim": 32,
    "num_hidden_layers|(encoder_|num_)?layers|depth": 4,
    "image_size": 16,
    "patch_size": 4,
    "max_source_positions|num_position_embeddings": 16,
    "num_(local_)?experts|moe_num_experts|num_query_tokens|latent_query_num|mm_tokens_per_image": 4,
}
# Lists with an entry for each layer, which a config makes anew when they are left out.
PER_LAYER = ("layer_types", "no_rope_layers", "moe_layers", "per_layer_config")
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
TILES = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
EXTRA: dict[str, dict[str, Any]] = {
    "Aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "Blip": {"vision_config.initializer_range": 0.02},
    "Blip2": {"vision_config.initializer_range": 0.02, "image_token_index": 90},
    "Cohere2Vision": {"alignment_intermediate_size": 48},
    "Gemma3": {"text_config.layer_types": ["sliding_attention", "full_attention"] * 2},
    "Gemma4": {
        "text_config.hidden_size_per_layer_input": 0,
        "text_config.layer_types": ["sliding_attention", "full_attention"] * 2,
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
        | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16},
    },
    "Glm4v": {"text_config.rope_parameters": ROPE},
    "GlmAsr": {"audio_config.intermediate_size": 128, "audio_config.num_key_value_heads": 4},
    "GotOcr2": {
        "vision_config.initializer_range": 0.02,
        "vision_config.output_channels": 8,
        "vision_config.global_attn_indexes": [1, 3],
    },
    "GraniteSpeech": {"has_lora_adapter": False},
    "InstructBlip": {"vision_config.initializer_range": 0.02, "image_token_index": 90},
    "Janus": {
        "vq_config.base_channels": 32,
        "vq_config.channel_multiplier": [1],
        "vq_config.latent_channels": 32,
    },
    "Llama4": {"vision_config.intermediate_size": 128, "vision_config.vision_output_dim": 32}
    | {"vision_config.projector_input_dim": 32, "vision_config.projector_output_dim": 32},
    "LlavaNext": TILES,
    "LlavaNextVideo": TILES,
    "LlavaOnevision": TILES,
    "Mllama": {"text_config.cross_attention_layers": [1, 3], "vision_config.num_global_layers": 2}
    | {"vision_config.intermediate_layers_indices": [1], "vision_config.vision_output_dim": 64},
    "Qwen2VL": {"text_config.rope_parameters": ROPE},
    "Qwen2_5_VL": {"text_config.rope_parameters": ROPE, "vision_config.fullatt_block_indexes": [1, 3]},
    "Qwen2_5OmniThinker": {"text_config.rope_parameters": ROPE, "vision_config.fullatt_block_indexes": [1, 3]}
    | {"vision_start_token_id": 90},
    "Qwen3VL": {"text_config.rope_parameters": ROPE, "vision_config.deepstack_visual_indexes": [0, 1, 2]},
    "Qwen3_5": {"text_config.head_dim": 32, "text_config.linear_num_key_heads": 2}
    | {"text_config.linear_num_value_heads": 4, "text_config.linear_key_head_dim": 8}
    | {"text_config.linear_value_head_dim": 8},
    "VipLlava": {"vision_feature_layers": [-2, 1]},
    "Voxtral": {"audio_token_id": 90, "audio_config.intermediate_size": 128},
}


def _shrunk(settings: dict[str, Any], tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` gives each special token an id inside the small vocabulary."""
    small = {}
    for key, value in settings.items():
        size = next((size for pattern, size in TINY.items() if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict):
            value = _shrunk(value, tokens)
        elif re.search("token_(id|index)$", str(key)) and isinstance(value, int | list):
            value = tokens.setdefault(value[0] if isinstance(value, list) else value, 70 + len(tokens))
        elif size and isinstance(value, int | list | tuple):
            value = size if isinstance(value, int) else [size] * len(value)
        small |= {} if key in PER_LAYER else {key: value}
    return small


def tiny(name: str) -> Any:
    kind = getattr(transformers, f"{name}ForConditionalGeneration", None) or getattr(transformers, name)
    settings = _shrunk(kind.config_class().to_dict(), {})
    for path, value in EXTRA.get(name, {}).items():
        part, _, key = path.rpartition(".")
        (settings[part] if part else settings)[key] = value
    return kind(kind.config_class.from_dict(settings)).eval()


def _other_values(example: Example, seed: int) -> Example:
    generator = torch.Generator().manual_seed(seed)
    return example.map(lambda t: torch.rand(t.shape, generator=generator) if t.is_floating_point() else t)


def media_of(model: Any) -> dict[str, Example]:
    """An input of each kind, with values that growkit has not seen. The output must depend on them."""
    found = {}
    for towers in find_towers(list(model.named_modules())):
        if example := next(examples_with(model, towers.medium), None):
            first, second = (_other_values(example, seed) for seed in (1, 2))
            if not torch.equal(first.run(model)[0], second.run(model)[0]):
                found[towers.medium.name] = first
    return found


def _measure(model: Any, grow: Callable[[], Any], media: dict[str, Example]) -> sweep.Row:
    try:
        grown = grow()
    except growkit.GrowkitError as error:
        return {"status": "refused", "why": str(error)}
    with tempfile.TemporaryDirectory() as folder:
        growkit.save(grown, folder)
        is_native = Path(folder, "config.json").exists()
        again = type(model).from_pretrained(folder) if is_native else growkit.load(folder, model)
        difference = max(output_difference(model, again, example) for example in media.values())
        layers = growkit.report(grown).layers
        dead = idle_blocks(again, layers, list(media.values()))
    weights = {name: p.shape for name, p in model.named_parameters() if p.ndim > 1}
    share = sum(grown.get_parameter(name).shape != shape for name, shape in weights.items() if not layers)
    status = "wrong" if difference > sweep.TOLERANCE else "dead" if dead else "ok"
    grew = {"layers": layers, "dead": dead} if layers else {"share": share / len(weights)}
    return {"status": status, "difference": difference, "native": is_native, **grew}


def one(name: str) -> sweep.Row:
    model = tiny(name)
    text = Example({"input_ids": torch.tensor([[5, 9, 4, 11, 6]])})
    # Some families can't run on text alone.
    given = text if _runs(model, text) else example_for(model)
    media = media_of(randomise(model, given))
    assert media, "the model's output depends on none of the inputs that were made"
    depth = _measure(model, lambda: growkit.deepen(model, given, 4), media)
    width = _measure(model, lambda: growkit.expand(model, given, 8), media)
    return {**width, "inputs": list(media), "given": list(given.kwargs), "depth": depth}


def _runs(model: Any, example: Example) -> bool:
    try:
        example.run(model)
    except (ValueError, TypeError, AttributeError):
        return False
    return True


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sweep.main("multimodal", FAMILIES, one)
