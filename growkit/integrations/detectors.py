"""Where the detectors of torchvision and transformers keep their classes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from growkit.integrations.transformers import has_config, has_labels


class ClassLayer(NamedTuple):
    """A layer whose rows are `anchors` blocks of classes, with `each` rows for a class."""

    path: str
    anchors: int = 1
    each: int = 1
    is_score: bool = True


def logits_with_background(model: nn.Module) -> set[int]:
    """The sizes of class axes whose last entry means "no object", as in DETR, and has to stay last."""
    configs = [vars(module).get("config") for module in model.modules() if has_config(module)]
    return {len(config.id2label) + 1 for config in configs if config and has_labels(config)}


def class_layers(modules: list[tuple[str, Any]]) -> tuple[list[ClassLayer], list[str]]:
    """Of a torchvision detector: the layers with rows for each class, and the attributes that count them.

    Its outputs are a list of detections, in which no axis shows the classes.
    """
    layers: list[ClassLayer] = []
    counts = []
    if any(_is(module, "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD") for _, module in modules):
        for path, module in modules:
            layers += _layers_of(path, module)
            if _is(module, "RetinaNetClassificationHead", "FCOSClassificationHead"):
                counts.append(f"{path}.num_classes")
            elif _is(module, "SSDClassificationHead", "SSDLiteClassificationHead"):
                counts.append(f"{path}.num_columns")
    return layers, counts


def _is(module: nn.Module, *names: str) -> bool:
    return any(
        kind.__name__ in names and kind.__module__.startswith("torchvision.") for kind in type(module).__mro__
    )


def _layers_of(path: str, module: Any) -> Iterator[ClassLayer]:
    if _is(module, "FastRCNNPredictor"):
        yield ClassLayer(f"{path}.cls_score")
        yield ClassLayer(f"{path}.bbox_pred", each=4, is_score=False)
    elif _is(module, "MaskRCNNPredictor"):
        yield ClassLayer(f"{path}.mask_fcn_logits", is_score=False)
    elif _is(module, "RetinaNetClassificationHead", "FCOSClassificationHead"):
        yield ClassLayer(f"{path}.cls_logits", module.num_anchors)
    elif _is(module, "SSDClassificationHead", "SSDLiteClassificationHead"):
        for name, level in module.module_list.named_children():
            inner, last = [
                item for item in level.named_modules(prefix=name) if isinstance(item[1], nn.Conv2d)
            ][-1]
            yield ClassLayer(f"{path}.module_list.{inner}", last.out_channels // module.num_columns)
