"""Write growkit/integrations/index.json from the installed torchvision and timm. Takes about ten minutes."""

import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torchvision import models

from growkit.integrations.index import digest
from growkit.pipeline.history import Architecture
from growkit.plan.planner import first_plan
from growkit.plan.widening import Widening
from growkit.sources.architectures import build
from growkit.sources.examples import example_for
from growkit.trace.explore import trace_model

# No layer is this wide by itself, so the axes that follow the number of classes stand out.
CLASSES = 1237


def architectures() -> Iterator[Architecture]:
    for package in (models, models.segmentation, models.video):
        for name in models.list_models(package):
            variants: list[dict[str, Any]] = [{}]
            if name in ("googlenet", "inception_v3"):
                variants = [{"aux_logits": True}, {"aux_logits": False}]
            elif package is models.segmentation and not name.startswith("lraspp"):
                variants = [{"aux_loss": True}, {}]
            yield from (Architecture("torchvision", name, {"num_classes": CLASSES, **v}) for v in variants)
    yield from (Architecture("timm", name, {"num_classes": CLASSES}) for name in timm.list_models())


def without_weights(architecture: Architecture) -> nn.Module:
    try:
        with torch.device("meta"):
            return build(architecture)
    except Exception:
        return build(architecture).to("meta")


def form_of(model: nn.Module) -> tuple[dict[str, int], dict[str, int]]:
    state = model.state_dict()
    classes = {key: list(t.shape).index(CLASSES) for key, t in state.items() if CLASSES in t.shape}
    stems = vars(model).get("pretrained_cfg", {}).get("first_conv") or next(
        (name for name, module in model.named_modules() if isinstance(module, nn.modules.conv._ConvNd)), ""
    )
    keys = [f"{stem}.weight" for stem in ([stems] if isinstance(stems, str) else stems)]
    return classes, {key: 1 for key in keys if key in state and state[key].shape[1:2] == (3,)}


def plan_of(architecture: Architecture) -> str:
    """How the stored tensors would grow. A model that can't be planned is like no other."""
    model = without_weights(architecture)
    try:
        _, step = first_plan(model, trace_model(model, example_for(model)), Widening(channels=1), [])
    except Exception as error:
        print(f"{architecture}: {error}", file=sys.stderr)
        return str(architecture)
    return repr([step.tensors.get(key) for key in sorted(model.state_dict())])


def main() -> None:
    warnings.simplefilter("ignore")
    forms: dict[str, dict[str, list[Architecture]]] = defaultdict(lambda: defaultdict(list))
    for architecture in architectures():
        model = without_weights(architecture)
        classes, inputs = form_of(model)
        key = json.dumps({"classes": classes, "inputs": inputs})
        forms[key][digest(model.state_dict(), classes, inputs)].append(architecture)
    lines = []
    for key, by_digest in forms.items():
        listed = {}
        for shapes, alike in by_digest.items():
            by_plan = defaultdict(list)
            for architecture in alike:
                by_plan[plan_of(architecture) if len(alike) > 1 else ""].append(str(architecture))
            listed[shapes] = list(by_plan.values())
        lines.append(json.dumps({**json.loads(key), "models": listed}, separators=(",", ":")))
    target = Path(__file__).parents[1] / "growkit" / "integrations" / "index.json"
    target.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
