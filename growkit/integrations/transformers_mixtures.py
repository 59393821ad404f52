"""transformers' mixture classes: their configs for a dense model, and how a model becomes one in place."""

import copy
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.integrations.libraries import is_from, optional
from growkit.integrations.transformers import (
    class_and_config,
    offline,
    quietly,
    transformers_class,
    without_code,
)
from growkit.torch_private import buffers_of, children_of, forward_hooks_of, parameters_of, pre_hooks_of


class Family(NamedTuple):
    """What a mixture class calls a block's feed-forward part, and the router in that."""

    block: str = "mlp"
    router: str = "gate"


# By model type. They are tried in this order, which is that of how many servers run them.
FAMILIES = {
    "mixtral": Family(),
    "qwen3_moe": Family(),
    "qwen2_moe": Family(),
    "granitemoe": Family("block_sparse_moe", "router"),
    "flex_olmo": Family(),
}
# The names of the stacked weights of the first layers and of the last.
FIRST, LAST = "experts.gate_up_proj", "experts.down_proj"
# With this at zero, a shared expert that the class insists on adds nothing.
SHARED_OUTPUT = "shared_expert.down_proj.weight"
_BALANCE = 0.01
# The sizes that a miniature has in place of a model's, and the tokens that it has to be run on.
_FEW_WORDS, _NARROW, _SHORTEST, MINIATURE_TOKENS = 32, 16, 4, 40
_LENGTH = re.compile(r"(?!.*(layer|pattern)).*(window|position|chunk).*")


def is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's linear layers have the input channels first in their weight."""
    return type(layer).__name__ == "Conv1D" and is_from(layer, "transformers")


def mixture_class(model: Any, family: str) -> str | None:
    """Name the family's class for the same task, if the model is of a stock class and there is one."""
    if not type(model).__module__.startswith("transformers.models."):
        return None
    # Past a length, this generation fills its cache anew, and no mixture class does that.
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and "prepare_inputs_for_generation" in vars(type(model)):
        return None
    auto = vars(optional("transformers.models.auto.modeling_auto"))
    tables = [table for key, table in auto.items() if re.fullmatch("MODEL_.*MAPPING_NAMES", key)]
    own = [table for table in tables if table.get(model.config.model_type) == type(model).__name__]
    return next((table[family] for table in own if family in table), None)


def family_of(name: str) -> Family:
    return FAMILIES[transformers_class(name).config_class.model_type]


def settings_of(config: Any) -> dict[str, Any]:
    """The config as JSON, without what names code or a path."""
    return dict(without_code(json.loads(config.to_json_string(use_diff=False))))


def config_from(name: str, settings: dict[str, Any]) -> Any:
    return class_and_config(settings | {"architectures": [name]}, Path())[1]


def mixture_config(
    model: Any, name: str, blocks: Collection[int], experts: int, top_k: int, width: int
) -> Any:
    """Make the config of class `name` that comes nearest to the dense model, with experts in these blocks."""
    dense, kind = model.config, transformers_class(name).config_class
    with quietly():
        stated, own, known = dense.to_dict(), type(dense)().to_dict(), kind().to_dict()
    window, count = stated.get("sliding_window") if "sliding_window" in own else None, dense.num_hidden_layers
    head_size = stated.get("head_dim") or dense.hidden_size // dense.num_attention_heads
    inferred = {
        "use_sliding_window": bool(window),
        "layer_types": ["sliding_attention" if window else "full_attention"] * count,
        "qkv_bias": any(key.endswith("q_proj.bias") for key in model.state_dict()),
        "attention_multiplier": head_size**-0.5,
    }
    mixture = {
        **dict.fromkeys(("num_experts", "num_local_experts"), experts),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size" if "moe_intermediate_size" in known else "intermediate_size": width,
        "shared_expert_intermediate_size": min(128, 8 * -(-width // 128)),
        "mlp_only_layers": [block for block in range(count) if block not in blocks],
        "norm_topk_prob": True,
        "router_aux_loss_coef": _BALANCE,
        "architectures": [name],
        "sliding_window": window,
        # A scale goes into the embedding, and must stay out of the head.
        "tie_word_embeddings": stated.get("tie_word_embeddings", False) and not embedding_scales(model),
    }
    # An entry that only one of the classes knows would be ignored by one and obeyed by the other.
    shared = {k: v for k, v in stated.items() if (k in own) == (k in known) or k == "head_dim"}
    settings = {k: v for k, v in inferred.items() if k in known} | shared
    settings |= {k: v for k, v in mixture.items() if k in known}
    del settings["model_type"]
    if model.dtype == torch.float64:
        settings["experts_implementation"] = "eager"  # The grouped kernel has no float64.
    with quietly():
        return kind(**settings, attn_implementation=dense._attn_implementation)  # noqa: SLF001


def skeleton(name: str, config: Any) -> Any:
    """Build a model without weights."""
    with quietly(), offline(), torch.device("meta"), torch.random.fork_rng([]):
        return transformers_class(name)(copy.deepcopy(config))


def is_as_built(model: Any) -> bool:
    """Whether the model has just the layers that its config builds, so that another class can take over."""

    def outline(whole: nn.Module) -> list[object]:
        layers = [(path, type(layer), "forward" in vars(layer)) for path, layer in whole.named_modules()]
        return [*layers, *((name, parameter.shape) for name, parameter in whole.named_parameters())]

    return outline(model) == outline(skeleton(type(model).__name__, model.config))


def has_hooks(module: nn.Module) -> bool:
    return bool(pre_hooks_of(module)) or not all(map(_captures_outputs, forward_hooks_of(module).values()))


def _captures_outputs(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def attention_parts(name: str, shapes: dict[str, torch.Size]) -> list[str]:
    """For a dense model's joint projection, the mixture's separate ones among `shapes`, in order."""
    parts = [name.replace("qkv_proj", f"{letter}_proj") for letter in "qkv"]
    return parts if "qkv_proj" in name and all(part in shapes for part in parts) else []


def gain_offsets(model: nn.Module) -> dict[str, float]:
    """Find the norms that store their gain less one, which those of the mixture classes don't."""
    offsets = {}
    for path, norm in model.named_modules():
        if (
            type(norm).__name__.endswith("RMSNorm")
            and (weight := parameters_of(norm).get("weight")) is not None
        ):
            zeros = torch.zeros(weight.shape, device=weight.device)
            if torch.func.functional_call(norm, {"weight": zeros}, torch.ones_like(zeros)).any():
                offsets[f"{path}.weight"] = 1.0
    return offsets


def embedding_scales(model: nn.Module) -> dict[str, float]:
    """Find the embeddings whose class scales them, which those of the mixture classes don't."""
    tables = ((path, table) for path, table in model.named_modules() if isinstance(table, nn.Embedding))
    scaled = ((path, table) for path, table in tables if "embed_scale" in buffers_of(table))
    return {f"{path}.weight": float(table.get_buffer("embed_scale")) for path, table in scaled}


def take_class(model: Any, mixture: Any, blocks: Collection[str]) -> None:
    """Give a dense model the classes, config and layers of a mixture's skeleton.

    Its modules stay the same objects, with their weights, hooks and modes, apart from the `blocks`. Layers
    that it did not have come from the skeleton, and need weights.
    """
    dense = skeleton(type(model).__name__, model.config)
    built = {path: dict(vars(module)) for path, module in dense.named_modules()}
    modules = dict(model.named_modules())
    for path, new in list(mixture.named_modules()):
        if path not in modules or f"{path}.".startswith(tuple(f"{block}." for block in blocks)):
            modules[path] = new.train(modules[path.rpartition(".")[0]].training)
        else:
            _take_over(modules[path], built[path], new)
        if path:
            parent, _, name = path.rpartition(".")
            children_of(modules[parent])[name] = modules[path]


def _take_over(old: nn.Module, built: dict[str, Any], new: nn.Module) -> None:
    """`built` is what the old class's constructor set. What a user has set since then stays."""
    state, bookkeeping = vars(old), {*vars(nn.Module()), "generation_config"}
    old.__class__ = type(new)
    # How the dense class was stored, and which of its layers were being watched, no longer holds.
    for name in {*built, "_weight_conversions", "_output_capturing_hooks_installed"} - vars(new).keys():
        state.pop(name, None)
    for name, value in vars(new).items():
        if name not in bookkeeping and (type(built.get(name)), built.get(name, ...)) != (type(value), value):
            state[name] = value
    for key in [key for key, hook in forward_hooks_of(old).items() if _captures_outputs(hook)]:
        del forward_hooks_of(old)[key]
    for name in buffers_of(old).keys() - buffers_of(new).keys():
        del buffers_of(old)[name]
    children_of(old).clear()


def miniature(model: Any) -> Any:
    """Build a narrow model of the same class and settings, with weights large enough that everything matters.

    Its windows and limits of position are so short that `MINIATURE_TOKENS` reach past them all.
    """
    dense, settings = model.config, copy.deepcopy(model.config.to_dict())
    lengths = sorted({entries[key] for entries, key in _lengths(settings)})
    for entries, key in list(_lengths(settings)):
        entries[key] = _SHORTEST * (1 + lengths.index(entries[key]))
    head_size = settings.get("head_dim") or dense.hidden_size // dense.num_attention_heads
    settings |= {key: 0 for key, value in settings.items() if key.endswith("token_id") and value is not None}
    settings |= {"num_attention_heads": 2, "hidden_size": 2 * head_size, "intermediate_size": _NARROW}
    settings |= {"num_key_value_heads": 1, "vocab_size": _FEW_WORDS, "dtype": None}
    del settings["model_type"]
    with quietly(), offline(), torch.random.fork_rng([]), torch.no_grad():
        small, generator = type(model)(type(dense)(**settings)).float(), torch.Generator().manual_seed(0)
        for weight in small.parameters():
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            weight.copy_(noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else weight + noise / 4)
    return small


def miniature_inputs() -> dict[str, Any]:
    return {"input_ids": torch.arange(MINIATURE_TOKENS)[None] * 7 % (_FEW_WORDS - 1) + 1, "use_cache": False}


def _lengths(settings: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _lengths(value)
        elif type(value) is int and value > 0 and _LENGTH.fullmatch(str(key)):
            yield settings, key


def serving_notes(config: Any) -> list[str]:
    notes = ["to add the balancing loss in training, set config.output_router_logits = True"]
    if config.hidden_act != "silu":
        notes.append(f"these experts use {config.hidden_act}, and servers that assume SiLU would be wrong")
    return notes
