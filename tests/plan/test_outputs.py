"""Which axis `outputs=` means."""

import pytest
import torch
import transformers
from support import Net, conv, images
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

import growkit


def heads(finish, **widths):
    def forward(m, x):
        features = m.stem(x).relu()
        return finish(*(getattr(m, name)(features) for name in widths)), features

    return Net(forward, stem=conv(3, 8), **{name: conv(8, width, 1) for name, width in widths.items()})


def widths(model):
    return [layer.out_channels for layer in model.children()]


def apart(*parts):
    return parts


@pytest.mark.parametrize(
    ("finish", "layers", "expected"),
    [
        (apart, {"cls": 4, "box": 4}, [8, 6, 4]),
        (apart, {"fc": 5, "aux": 5}, [8, 7, 7]),
        (
            lambda a, b, c: torch.cat([a, b, c.sigmoid()], 1).flatten(2),
            {"a": 4, "b": 1, "c": 5},
            [8, 4, 1, 7],
        ),
    ],
)
def test_only_the_classes_grow(finish, layers, expected):
    assert widths(growkit.expand(heads(finish, **layers), images(), outputs=2)) == expected


def test_two_tasks_are_refused_until_one_is_named():
    model = heads(apart, colour=3, shape=5)
    with pytest.raises(growkit.GrowkitError, match=r"colour \(3\), shape \(5\).*only="):
        growkit.expand(model, images(), outputs=2)
    assert widths(growkit.expand(model, images(), outputs=2, only="shape")) == [8, 3, 7]


def test_boxes_do_not_grow_in_place_of_classes_that_are_held():
    with pytest.raises(growkit.GrowkitError, match="softmax"):
        growkit.expand(heads(lambda a, b: (a.softmax(1), b), cls=5, box=4), images(), outputs=2)


def test_each_anchor_of_a_joined_prediction_gains_the_classes():
    def forward(m, x):
        x = m.predict(x).view(len(x), m.anchors, m.each, 8, 8).permute(0, 1, 3, 4, 2)
        centre, size, scores = x.sigmoid().split((2, 2, m.each - 4), 4)
        return torch.cat([centre * 8, size**2, scores], 4).view(len(x), -1, m.each), x

    model, x = Net(forward, predict=conv(3, 24), anchors=3, each=8), images()
    grown = growkit.expand(model, x, outputs=2)
    assert (grown.anchors, grown.each) == (3, 10)
    assert_close(grown(x)[0][..., :8], model(x)[0])


def test_no_object_stays_the_last_class(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=5, num_labels=3)
    model, x = transformers.YolosForObjectDetection(config).eval(), images(side=32, batch=1)
    growkit.expand(model, x, outputs=2).save_pretrained(tmp_path)
    new, old = type(model).from_pretrained(tmp_path)(x), model(x)
    assert_close(new.logits[..., [0, 1, 2, 5]], old.logits)
    assert_close(new.pred_boxes, old.pred_boxes)


@pytest.mark.parametrize("name", ["MaskRCNN", "RetinaNet", "FCOS", "SSD"])
def test_a_torchvision_detector_finds_what_it_did_and_trains_on_a_new_class(name):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8))
    backbone.out_channels = [32] if name == "SSD" else 32
    anchors = AnchorGenerator(((16,),), ((1.0,) if name == "FCOS" else (0.5, 1.0),))
    sizes = {"num_classes": 3, "min_size": 32, "max_size": 32}
    if name == "SSD":
        model = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (32, 32), 3)
    elif name == "MaskRCNN":
        pools = {f"{part}_roi_pool": MultiScaleRoIAlign(["0"], 2, 2) for part in ("box", "mask")}
        model = detection.MaskRCNN(
            backbone, rpn_anchor_generator=anchors, box_detections_per_img=4, **pools, **sizes
        )
    else:
        model = getattr(detection, name)(backbone, anchor_generator=anchors, score_thresh=0.005, **sizes)
    x = [torch.rand(3, 32, 32)]
    grown = growkit.expand(model.eval(), (x,), outputs=2)
    assert len(model(x)[0]["boxes"])
    assert any(group.after > group.before and not group.held for group in growkit.report(grown).groups)
    assert_close(grown(x), model(x), atol=1e-4, rtol=1e-4)
    target = {
        "boxes": torch.tensor([[4.0, 4, 20, 20]]),
        "labels": torch.tensor([4]),
        "masks": torch.ones(1, 32, 32).byte(),
    }
    assert sum(grown.train()(x, [target]).values()).isfinite()


def test_a_detector_that_would_list_the_new_class_is_told_what_to_set():
    backbone = nn.Sequential(nn.Conv2d(3, 32, 16, 16))
    backbone.out_channels = [32]
    model = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (32, 32), 2, score_thresh=0.0).eval()
    x = ([torch.rand(3, 32, 32)],)
    with pytest.raises(growkit.GrowkitError, match="score_thresh"):
        growkit.expand(model, x, outputs=1)
    model.score_thresh = 0.001
    assert growkit.expand(model, x, outputs=1).head.classification_head.num_columns == 3
