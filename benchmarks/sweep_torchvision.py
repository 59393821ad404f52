"""All of torchvision's classifiers, its segmentation and video models, and one detector."""

from typing import Any

import sweep
import torch
from checks import randomise
from torchvision import models

DETECTOR = "fasterrcnn_mobilenet_v3_large_320_fpn"
KINDS = {
    "classification": models.list_models(models),
    "segmentation": models.list_models(models.segmentation),
    "video": models.list_models(models.video),
    "detection": [DETECTOR],
}


def setting(name: str) -> tuple[dict[str, Any], Any]:
    """Small inputs, where the model allows them; widths are the real ones."""
    if name == DETECTOR:
        options = {"weights_backbone": None, "num_classes": 5, "box_score_thresh": 0.0}
        return options | {"box_detections_per_img": 20}, ([torch.rand(3, 160, 160)],)
    if name in KINDS["segmentation"]:
        return {"weights_backbone": None, "aux_loss": not name.startswith("lraspp")}, torch.randn(
            2, 3, 64, 64
        )
    if name in KINDS["video"]:
        frames, side = (16, 224) if name.startswith(("mvit", "s3d")) else (8, 64)
        return {}, torch.randn(1 if side == 224 else 2, 3, frames, side, side)
    if name.startswith("vit"):
        side = 56 if name.endswith("14") else 64
        return {"image_size": side}, torch.randn(2, 3, side, side)
    side = 299 if name == "inception_v3" else 224 if name == "maxvit_t" else 96
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return options, torch.randn(2, 3, side, side)


def one(name: str) -> sweep.Row:
    options, inputs = setting(name)
    kind = next(kind for kind, names in KINDS.items() if name in names)
    return {"kind": kind, **sweep.measure(randomise(models.get_model(name, **options), inputs), inputs)}


if __name__ == "__main__":
    sweep.main("torchvision", [name for names in KINDS.values() for name in names], one)
