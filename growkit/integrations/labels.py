"""The names of a classifier's classes, where transformers and timm keep them."""

import re
from collections.abc import Sequence
from typing import Any

from growkit.integrations.libraries import optional
from growkit.integrations.transformers import has_config
from growkit.store import run_note


def placeholders(start: int, stop: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(start, stop)]


def class_names(model: Any) -> list[str]:
    """The name of each output. Empty if the model has no place for them."""
    if notes := run_note.attached(model):
        names = notes[run_note.NOTE]["classes"]
        return names + placeholders(len(names), run_note.output_count(model))
    return _library_names(model)


def class_count(model: Any) -> int:
    """The number of classes. Every config of transformers has labels, also where the model has no classes."""
    has_none = has_config(model) and not re.search("Classif|Detect|Segment", type(model).__name__)
    return 0 if has_none else len(class_names(model))


def _library_names(model: Any) -> list[str]:
    if has_config(model):
        return [name for _, name in sorted((model.config.id2label or {}).items())]
    settings, count = vars(model).get("pretrained_cfg"), getattr(model, "num_classes", 0)
    if not isinstance(settings, dict):
        return []
    names = settings.get("label_names") or ()
    if not names and (subset := optional("timm.data").infer_imagenet_subset(model)):
        names = optional("timm.data").ImageNetInfo(subset).label_names()
    by_index = {int(k): v for k, v in names.items()} if isinstance(names, dict) else dict(enumerate(names))
    return [by_index.get(index, name) for index, name in enumerate(placeholders(0, count))]


def name_classes(model: Any, old: list[str], labels: Sequence[str]) -> None:
    """`old` are the names from before a growth. New classes without `labels` get placeholders."""
    if note := run_note.attached(model, len(old)).get(run_note.NOTE):
        run_note.attach(model, {run_note.NOTE: note | ({"classes": [*old, *labels]} if labels else {})})
    names = _library_names(model)
    if len(names) <= len(old):
        return
    names = [*old, *(labels or placeholders(len(old), len(names)))]
    if has_config(model):
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}
    elif labels or model.pretrained_cfg.get("label_names"):
        stated = {"label_names": names, "num_classes": len(names)}
        if descriptions := model.pretrained_cfg.get("label_descriptions"):
            stated["label_descriptions"] = {name: name for name in names} | descriptions
        model.pretrained_cfg = model.default_cfg = model.pretrained_cfg | stated
