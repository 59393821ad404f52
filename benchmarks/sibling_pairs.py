"""Pairs of published models of one family, each a source and a larger target."""

import math
from typing import Any

import timm
import torchvision
import transformers
from torch import nn

# Published sizes: blocks, width, MLP width, query heads, key heads, size of a head.
DECODERS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "SmolLM2-135M": ("llama", (30, 576, 1536, 9, 3, 64), {"tie_word_embeddings": True}),
    "SmolLM2-360M": ("llama", (32, 960, 2560, 15, 5, 64), {"tie_word_embeddings": True}),
    "SmolLM2-1.7B": ("llama", (24, 2048, 8192, 32, 32, 64), {"tie_word_embeddings": True}),
    "Llama-2-7B": ("llama", (32, 4096, 11008, 32, 32, 128), {}),
    "Llama-2-13B": ("llama", (40, 5120, 13824, 40, 40, 128), {}),
    "Llama-3.2-1B": ("llama", (16, 2048, 8192, 32, 8, 64), {"tie_word_embeddings": True}),
    "Llama-3.2-3B": ("llama", (28, 3072, 8192, 24, 8, 128), {"tie_word_embeddings": True}),
    "Llama-3.1-8B": ("llama", (32, 4096, 14336, 32, 8, 128), {}),
    "Llama-3.1-70B": ("llama", (80, 8192, 28672, 64, 8, 128), {}),
    "Mistral-7B": ("mistral", (32, 4096, 14336, 32, 8, 128), {}),
    "Mistral-Nemo-12B": ("mistral", (40, 5120, 14336, 32, 8, 128), {}),
    "Qwen2.5-0.5B": ("qwen2", (24, 896, 4864, 14, 2, 64), {"tie_word_embeddings": True}),
    "Qwen2.5-1.5B": ("qwen2", (28, 1536, 8960, 12, 2, 128), {"tie_word_embeddings": True}),
    "Qwen2.5-3B": ("qwen2", (36, 2048, 11008, 16, 2, 128), {"tie_word_embeddings": True}),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4, 128), {}),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8, 128), {"tie_word_embeddings": True}),
    "Qwen3-1.7B": ("qwen3", (28, 2048, 6144, 16, 8, 128), {"tie_word_embeddings": True}),
    "Qwen3-4B": ("qwen3", (36, 2560, 9728, 32, 8, 128), {"tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (36, 4096, 12288, 32, 8, 128), {}),
    "Gemma-2-2B": ("gemma2", (26, 2304, 9216, 8, 4, 256), {}),
    "Gemma-2-9B": ("gemma2", (42, 3584, 14336, 16, 8, 256), {}),
    "Gemma-3-270M": ("gemma3_text", (18, 640, 2048, 4, 1, 256), {}),
    "Gemma-3-1B": ("gemma3_text", (26, 1152, 6912, 4, 1, 256), {}),
    "OLMo-2-7B": ("olmo2", (32, 4096, 11008, 32, 32, 128), {}),
    "OLMo-2-13B": ("olmo2", (40, 5120, 13824, 40, 40, 128), {}),
    "Granite-3.1-2B": ("granite", (40, 2048, 8192, 32, 8, 64), {"tie_word_embeddings": True}),
    "Granite-3.1-8B": ("granite", (40, 4096, 12800, 32, 8, 128), {"tie_word_embeddings": True}),
    "Pythia-70M": ("gpt_neox", (6, 512, 2048, 8, 8, 64), {}),
    "Pythia-160M": ("gpt_neox", (12, 768, 3072, 12, 12, 64), {}),
    "Pythia-410M": ("gpt_neox", (24, 1024, 4096, 16, 16, 64), {}),
    "Pythia-1.4B": ("gpt_neox", (24, 2048, 8192, 16, 16, 128), {}),
    "GPT-2": ("gpt2", (12, 768, 3072, 12, 12, 64), {}),
    "GPT-2-medium": ("gpt2", (24, 1024, 4096, 16, 16, 64), {}),
    "GPT-2-large": ("gpt2", (36, 1280, 5120, 20, 20, 64), {}),
    "OPT-1.3B": ("opt", (24, 2048, 8192, 32, 32, 64), {}),
    "OPT-2.7B": ("opt", (32, 2560, 10240, 32, 32, 80), {}),
    "BERT-mini": ("bert", (4, 256, 1024, 4, 4, 64), {}),
    "BERT-medium": ("bert", (8, 512, 2048, 8, 8, 64), {}),
    "BERT-base": ("bert", (12, 768, 3072, 12, 12, 64), {}),
    "BERT-large": ("bert", (24, 1024, 4096, 16, 16, 64), {}),
    "ModernBERT-base": ("modernbert", (22, 768, 1152, 12, 12, 64), {}),
    "ModernBERT-large": ("modernbert", (28, 1024, 2624, 16, 16, 64), {}),
    "T5-small": ("t5", (6, 512, 2048, 8, 8, 64), {}),
    "T5-base": ("t5", (12, 768, 3072, 12, 12, 64), {}),
    "Whisper-tiny": ("whisper", (4, 384, 1536, 6, 6, 64), {}),
    "Whisper-base": ("whisper", (6, 512, 2048, 8, 8, 64), {}),
    "ViT-base": ("vit", (12, 768, 3072, 12, 12, 64), {}),
    "ViT-large": ("vit", (24, 1024, 4096, 16, 16, 64), {}),
    "DINOv2-small": ("dinov2", (12, 384, 1536, 6, 6, 64), {}),
    "DINOv2-base": ("dinov2", (12, 768, 3072, 12, 12, 64), {}),
}
_PAIRS = """
    SmolLM2-135M SmolLM2-360M; SmolLM2-360M SmolLM2-1.7B; Llama-2-7B Llama-2-13B; Llama-3.2-1B Llama-3.2-3B;
    Llama-3.2-1B Llama-3.1-8B; Llama-3.1-8B Llama-3.1-70B; Mistral-7B Mistral-Nemo-12B;
    Qwen2.5-0.5B Qwen2.5-1.5B; Qwen2.5-0.5B Qwen2.5-3B; Qwen2.5-1.5B Qwen2.5-7B; Qwen3-0.6B Qwen3-1.7B;
    Qwen3-1.7B Qwen3-4B; Qwen3-4B Qwen3-8B; Gemma-2-2B Gemma-2-9B; Gemma-3-270M Gemma-3-1B;
    OLMo-2-7B OLMo-2-13B; Granite-3.1-2B Granite-3.1-8B; Pythia-70M Pythia-160M; Pythia-410M Pythia-1.4B;
    GPT-2 GPT-2-medium; GPT-2-medium GPT-2-large; OPT-1.3B OPT-2.7B; BERT-mini BERT-medium;
    BERT-base BERT-large; ModernBERT-base ModernBERT-large; T5-small T5-base; Whisper-tiny Whisper-base;
    ViT-base ViT-large; DINOv2-small DINOv2-base; torchvision:resnet18 torchvision:resnet34;
    torchvision:resnet50 torchvision:resnet101; torchvision:resnet50 torchvision:wide_resnet101_2;
    torchvision:resnext50_32x4d torchvision:resnext101_32x8d; torchvision:mnasnet0_5 torchvision:mnasnet1_0;
    torchvision:shufflenet_v2_x0_5 torchvision:shufflenet_v2_x1_0;
    torchvision:convnext_tiny torchvision:convnext_small;
    torchvision:convnext_tiny torchvision:convnext_base; torchvision:swin_t torchvision:swin_s;
    torchvision:efficientnet_b0 torchvision:efficientnet_b1;
    torchvision:efficientnet_b1 torchvision:efficientnet_b2;
    torchvision:densenet121 torchvision:densenet169; timm:vit_tiny_patch16_224 timm:vit_small_patch16_224;
    timm:deit3_small_patch16_224 timm:deit3_medium_patch16_224; timm:resnet18d timm:resnet34d;
    timm:seresnet50 timm:seresnet101; timm:mobilenetv2_050 timm:mobilenetv2_100;
    timm:mobilenetv3_small_050 timm:mobilenetv3_small_100; timm:poolformer_s12 timm:poolformer_s24;
    timm:resmlp_12_224 timm:resmlp_24_224; timm:gmlp_ti16_224 timm:gmlp_s16_224;
    timm:pvt_v2_b1 timm:pvt_v2_b2; timm:xcit_tiny_12_p16_224 timm:xcit_small_12_p16_224;
    timm:regnetx_002 timm:regnetx_004
"""
PAIRS = [tuple(pair.split()) for pair in _PAIRS.split(";")]
# transformers models are built with their widths and depths divided by these. Numbers of heads stay.
NARROWER, SHALLOWER = 8, 4
_HEADS: dict[str, Any] = {
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
    "vit": transformers.AutoModelForImageClassification,
    "dinov2": transformers.AutoModelForImageClassification,
}


def _fields(
    family: str, blocks: int, width: int, mlp: int, heads: int, key_heads: int, head: int
) -> dict[str, Any]:
    if family == "t5":
        return {"num_layers": blocks, "d_model": width, "d_ff": mlp, "num_heads": heads, "d_kv": head}
    if family == "whisper":
        sizes = {"layers": blocks, "ffn_dim": mlp, "attention_heads": heads}
        both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        return both | {"d_model": width, "max_source_positions": 16, "num_mel_bins": 12}
    fields = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": heads}
    if family in ("vit", "dinov2"):
        return (
            fields
            | {"image_size": 32, "patch_size": 8}
            | ({"intermediate_size": mlp} if family == "vit" else {})
        )
    if family in ("gpt2", "opt"):
        return fields | ({"ffn_dim": mlp} if family == "opt" else {})
    if family in ("gpt_neox", "bert", "modernbert"):
        return fields | {"intermediate_size": mlp}
    stated = {"head_dim": head} if family in ("llama", "mistral", "qwen3", "gemma2", "gemma3_text") else {}
    return fields | {"intermediate_size": mlp, "num_key_value_heads": key_heads} | stated


def config_of(name: str) -> Any:
    family, (blocks, width, mlp, heads, key_heads, head), others = DECODERS[name]
    narrow = [size // NARROWER for size in (width, mlp, head)]
    fields = _fields(family, math.ceil(blocks / SHALLOWER), *narrow[:2], heads, key_heads, narrow[2])
    tokens = dict.fromkeys(("pad", "bos", "eos", "cls", "sep", "decoder_start"), 1)
    text = {"vocab_size": 99} | {f"{token}_token_id": number for token, number in tokens.items()}
    return transformers.AutoConfig.for_model(
        family, **fields, **others, **({} if "image_size" in fields else text)
    )


def build(name: str) -> nn.Module:
    library, _, own = name.rpartition(":")
    if library:
        return (timm.create_model if library == "timm" else torchvision.models.get_model)(own).eval()
    config = config_of(name)
    return _HEADS.get(config.model_type, transformers.AutoModelForCausalLM).from_config(config).eval()
