"""The attributes in which a timm model describes the widths of its features."""

from typing import Any

from growkit.errors import Attempt
from growkit.integrations.libraries import is_from

_HEADS = ("global_pool", "head", "classifier", "fc")
# A module, and whether its "inputs", "outputs" or "weights" have the width.
Place = tuple[str, str]


def described_places(modules: list[tuple[str, Any]]) -> dict[str, list[Place]]:
    """For each such attribute, the places that show its value, the most telling first."""
    found: dict[str, list[Place]] = {}
    paths = {id(module): path for path, module in modules}
    for path, module in modules:
        state, prefix = vars(module), f"{path}." if path else ""
        if "num_features" in state and "head_hidden_size" in state and is_from(module, "timm"):
            heads = [(prefix + child, "inputs") for child in _HEADS]
            found[f"{prefix}num_features"] = [("forward_features()", "outputs")] * (not path) + heads
            with Attempt("finding the classifier"):
                last = module.get_classifier()
                place = paths[id(last[0] if isinstance(last, tuple) else last)], "inputs"
                found[f"{prefix}head_hidden_size"] = [place if module.num_classes else (path, "outputs")]
        info = state.get("feature_info")
        home, stages = ("feature_info.info", info.info) if hasattr(info, "info") else ("feature_info", info)
        for index, stage in enumerate(stages) if isinstance(stages, list) else ():
            if isinstance(stage, dict):
                name = str(stage.get("module"))
                # timm's feature extractors flatten the model's names, or keep the model as a child.
                named = [prefix + spelling for spelling in (name, name.replace(".", "_"), f"model.{name}")]
                parts = [part for part in reversed(paths.values()) if part.startswith(f"{named[0]}.")]
                side = "inputs" if stage.get("hook_type") == "forward_pre" else "outputs"
                places = [(part, side) for part in (*named, *sorted(parts, key=lambda part: part.count(".")))]
                found[f"{prefix}{home}.{index}.num_chs"] = [*places, (path, "weights")]
    return found
