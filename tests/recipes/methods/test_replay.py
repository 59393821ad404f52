"""ER and DER++, and the augmentation that goes with them."""

from types import SimpleNamespace

import pytest
import torch
from growkit.recipes.methods.replay import Replaying
from growkit.recipes.training.augmentation import augmented


@pytest.mark.parametrize("method", ["er", "der++"])
def test_stored_images_keep_earlier_classes_and_are_counted(run, method):
    split = {"scenario": "class-mnist", "groups": "0,1,2/3,4,5/6,7,8", "epochs": 8, "lr": 0.1}
    replayed, plain = run(**split, method=method, buffer_size=30, augment="none"), run(**split, method="sgd")
    assert replayed["aac"] > 0.8 > 0.6 > plain["aac"]
    assert replayed["stored_images"] == 30
    assert plain["task_incremental"]["aac"] > plain["aac"] + 0.2


def test_the_buffer_is_a_uniform_sample_whose_labels_stay_with_their_images():
    counts = torch.zeros(40)
    for _ in range(500):
        method = SimpleNamespace(config=SimpleNamespace(buffer_size=10), buffer={}, seen=0)
        for method.images in torch.arange(40).split(8):
            Replaying.remember(method, labels=-method.images)
        assert method.buffer["images"].equal(-method.buffer["labels"])
        assert len(method.buffer["images"].unique()) == 10
        counts[method.buffer["images"]] += 1
    assert (counts / 500 - 0.25).abs().max() < 0.07


@pytest.mark.parametrize(("kind", "count"), [("none", 1), ("crop", 9), ("crop-flip", 18)])
def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(kind, count):
    image = torch.randint(1, 256, (3, 8, 9), dtype=torch.uint8)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    shifts = [padded[:, top : top + 8, left : left + 9] for top in range(3) for left in range(3)]
    found = augmented(image.expand(400, 3, 8, 9), kind).unique(dim=0)
    assert len(found) == count
    assert all(any(one.equal(s) or one.equal(s.flip(2)) for s in shifts) for one in found)
