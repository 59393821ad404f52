"""The attributes in which a timm model describes its features: their widths, and their modules."""

from typing import Any

from torch import nn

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


def follow_blocks(model: nn.Module, placed: list[tuple[str, str, bool]]) -> None:
    """Keep each `feature_info` true. `placed`: a block's new path, its source's old one, and if it is new."""
    done = set()
    for path, module in model.named_modules():
        info = vars(module).get("feature_info")
        entries: Any = getattr(info, "info", info)
        # A feature extractor may keep the model as a child, and use that one's names.
        prefix = f"{path}." * bool(path) + "model." * (type(module).__name__ == "FeatureGetterNet")
        is_info = isinstance(entries, list) and all(isinstance(e, dict) and "module" in e for e in entries)
        if is_info and id(entries) not in done and placed[0][0].startswith(prefix):
            done.add(id(entries))
            inner = [
                (new.removeprefix(prefix), old.removeprefix(prefix), is_new) for new, old, is_new in placed
            ]
            _follow(entries, inner, is_indexed=entries is not info)


def _follow(entries: list[Any], placed: list[tuple[str, str, bool]], is_indexed: bool) -> None:
    """Where `out_indices` count the entries, those follow only if the entries are just the blocks."""
    by_module, depth = {entry["module"]: entry for entry in entries}, sum(not is_new for *_, is_new in placed)
    if all(old in by_module for _, old, _ in placed) and (
        len(entries) == depth if is_indexed else len(entries) > 1
    ):
        start = entries.index(by_module[placed[0][1]])
        entries[start : start + depth] = [{**by_module[old], "module": new} for new, old, _ in placed]
        return
    # A feature is taken after the last of the new blocks that follow its own.
    last, old_path = {}, ""
    for new, old, is_new in placed:
        last[old_path := old_path if is_new else old] = new
    for index, entry in enumerate(entries):
        for old, new in last.items():
            if f"{entry['module']}.".startswith(f"{old}."):
                entries[index] = {**entry, "module": new + entry["module"].removeprefix(old)}
