"""New classes for a detector that returns its detections and not its logits."""

from dataclasses import replace

from torch import nn

from growkit.integrations.detectors import ClassLayer
from growkit.plan.resizing import AxisGrowth, Fill, Resizing, Run, TensorGrowth

# A new logit starts this far below the mean of the old ones, which leaves their softmax within 1e-5.
_MARGIN = 12.0


def with_new_classes(
    plan: Resizing, model: nn.Module, layers: list[ClassLayer], counts: dict[str, int], amount: int
) -> Resizing:
    """Add to a plan `amount` classes for each anchor, whose logits start far below the old ones."""
    tensors, attributes = dict(plan.tensors), dict(plan.attributes)
    attributes.update({path: (count, count + amount) for path, count in counts.items()})
    for path, anchors, each, is_score in layers:
        layer = model.get_submodule(path)
        count = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
        rows = getattr(layer, count)
        attributes[f"{path}.{count}"] = rows, rows + anchors * each * amount
        run = Run(rows // anchors, each * amount, each, Fill.MEAN if each == 1 else Fill.COPY)
        for name, _ in layer.named_parameters(prefix=path):
            growth = tensors.get(name, TensorGrowth())
            tensors[name] = replace(
                growth,
                axes=(*growth.axes, AxisGrowth(0, (run,) * anchors)),
                shift=-_MARGIN if is_score and name.endswith("bias") else 0.0,
            )
    return replace(plan, tensors=tensors, attributes=attributes)
