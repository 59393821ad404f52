"""transformers families at tiny sizes: what grows, and whether stock transformers reloads the result."""

import tempfile
from pathlib import Path
from typing import Any

import sweep
import torch
import transformers
from checks import output_difference, randomise

import growkit
from growkit.pipeline.history import history_of
from growkit.sources.examples import example_for

# Most configs map these names onto their own.
TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"encoder_layers": 2, "decoder_layers": 2, "num_decoder_layers": 2, "decoder_attention_heads": 4},
    **{"ffn_dim": 80, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80, "d_ff": 80, "d_kv": 16, "hidden_dim": 80},
    **{
        "word_embed_proj_dim": 64,
        "rotary_dim": 8,
        "image_size": 32,
        "patch_size": 8,
        "moe_intermediate_size": 24,
    },
}
DECODERS = """
    GPT2LMHeadModel GPTNeoXForCausalLM GPTJForCausalLM GPTBigCodeForCausalLM OPTForCausalLM BloomForCausalLM
    FalconForCausalLM LlamaForCausalLM MistralForCausalLM MixtralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM
    GemmaForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM PhiForCausalLM Phi3ForCausalLM StableLmForCausalLM
    Starcoder2ForCausalLM OlmoForCausalLM Olmo2ForCausalLM GraniteForCausalLM CohereForCausalLM
    SmolLM3ForCausalLM MptForCausalLM MambaForCausalLM
""".split()  # noqa: SIM905
OTHERS = """
    BertForMaskedLM RobertaForSequenceClassification DistilBertForSequenceClassification ModernBertForMaskedLM
    T5ForConditionalGeneration BartForConditionalGeneration WhisperForConditionalGeneration
    ViTForImageClassification Dinov2ForImageClassification Wav2Vec2ForCTC
""".split()  # noqa: SIM905
EXTRA = {
    "Wav2Vec2ForCTC": {"conv_dim": [16] * 7},
    "WhisperForConditionalGeneration": {"max_source_positions": 16},
}


def tiny(name: str) -> Any:
    kind = getattr(transformers, name)
    defaults = kind.config_class()
    settable = {key: value for key, value in TINY.items() if _is_setting(defaults, key)}
    return kind(kind.config_class(**settable, **EXTRA.get(name, {}))).eval()


def _is_setting(config: Any, key: str) -> bool:
    return hasattr(config, key) and not isinstance(getattr(type(config), key, None), property)


def one(name: str) -> sweep.Row:
    model = tiny(name)
    inputs = example_for(model)

    def reloaded(grown: Any) -> sweep.Row:
        with tempfile.TemporaryDirectory() as folder:
            growkit.save(grown, folder)
            is_native = Path(folder, "config.json").exists()
            again = type(model).from_pretrained(folder) if is_native else growkit.load(folder)
            assert output_difference(model, again, inputs.fresh(5)) < sweep.TOLERANCE, (
                "the reloaded model differs"
            )
        changes = history_of(grown).plans[-1].change.attributes.items()  # type: ignore[union-attr]
        config = {
            path[7:]: change for path, change in changes if path.startswith("config.") and "eps" not in path
        }
        return {"native": is_native, "config": config}

    kind = "decoder" if name in DECODERS else "other"
    return {"kind": kind, **sweep.measure(randomise(model, inputs), inputs, reloaded)}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sweep.main("transformers", DECODERS + OTHERS, one)
