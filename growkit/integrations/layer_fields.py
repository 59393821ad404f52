"""The settings in which transformers and timm name layers by their numbers."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from growkit.errors import Attempt
from growkit.integrations.libraries import is_from


class Meaning(Enum):
    """What a layer's number stands for, which decides where it goes when blocks are added."""

    BLOCK = auto()  # that very block, with its weights
    OUTPUT = auto()  # the result of that block, and so of the new ones that follow it
    COUNT = auto()  # the first so many blocks, or the hidden state after them
    LAST = auto()  # the last so many blocks
    KIND = auto()  # a list of the blocks of one kind, which their copies have too


_FIELDS = {
    Meaning.BLOCK: "alignment_heads kv_source_layers word_timestamp_layer",
    Meaning.OUTPUT: """
        backbone_out_indices deepstack_visual_indexes eval_idx extract_layers insert_layer_id
        intermediate_hidden_state_indices intermediate_hook_ids moe_layer_end_index
    """,
    Meaning.COUNT: """
        accept_hidden_layer assistant_early_exit dola_layers feature_layer first_k_dense_replace
        intermediate_layers_indices max_window_layers moe_layer_start_index num_dense_layers
        num_first_full_attention_layers spatial_vision_layer vision_feature_layer
    """,
    Meaning.LAST: "num_kv_shared_layers num_last_full_attention_layers",
    Meaning.KIND: """
        attn_layer_indices cross_attention_layers full_attn_idxs fullatt_block_indexes global_attention_blocks
        global_attn_indexes hybrid_layer_ids local_layer_ids mlp_only_layers moe_layers residual_block_indices
        window_block_indices
    """,
}
_MEANINGS = {name: meaning for meaning, names in _FIELDS.items() for name in names.split()}
# The part of a model that a field counts in, where its own name does not say.
_PARTS = {"alignment_heads": "decoder", "eval_idx": "decoder", "extract_layers": "vision"}


def known_meaning(owner: Any, name: str) -> Meaning | None:
    if name.lstrip("_") == "out_indices" and is_from(owner, "timm"):
        return Meaning.OUTPUT
    if name.lstrip("_") == "out_indices" and _has_numbered_stages(owner):
        return Meaning.COUNT
    return _MEANINGS.get(name) if is_from(owner, "transformers") else None


def part_counted(name: str) -> str:
    return _PARTS.get(name, "")


def stage_count(owner: Any) -> int | None:
    """How many stages a backbone's `out_indices` choose from. They name blocks only if each is a stage."""
    if is_from(owner, "timm") and (info := vars(owner).get("feature_info", owner)) and hasattr(info, "info"):
        return len(info.info)
    return len(owner.stage_names) - 1 if _has_numbered_stages(owner) else None


def _has_numbered_stages(owner: Any) -> bool:
    names = vars(owner).get("stage_names") if is_from(owner, "transformers") else None
    return isinstance(names, list) and names == _stage_names(len(names) - 1)


def _stage_names(count: int) -> list[str]:
    return ["stem", *(f"stage{number}" for number in range(1, count + 1))]


def stage_fields(owner: Any, name: str, indices: list[int], depth: int) -> Mapping[str, Any]:
    """The names that a transformers backbone keeps beside its `out_indices`, for a new depth."""
    if name != "_out_indices":
        return {}
    names = _stage_names(depth)
    return {"stage_names": names, "_out_features": [names[index] for index in indices]}


def usual_entries(owner: Any, name: str) -> Any:
    """A list such as `layer_types` as the family has it at its default depth, which shows its period."""
    with Attempt("making a default config"):
        return getattr(type(owner)(), name) if is_from(owner, "transformers") else None
    return None


def reads_back(settings: Any) -> bool:
    """Whether a transformers config stays as it is when it is loaded. Some overwrite a last layer's type."""
    if not is_from(settings, "transformers"):
        return True
    with Attempt("loading a config again"):
        return bool(type(settings).from_dict(settings.to_dict()).to_dict() == settings.to_dict())
    return False
