"""Vary each constant of the router's patch features, and score their discriminant on validation images.

python benchmarks/router_patches.py DATA
"""

import sys
from unittest import mock

import torch
from growkit.recipes.scenarios.build import build_scenario
from growkit.recipes.training.configuration import resolve

from growkit.sparse import patches
from growkit.sparse.discriminant import discriminant, scores, with_classes

TRIALS = {
    "_MOST_FILTERS": (256, 128, 64),
    "_SIDE": (4, 8),
    "_GRID": (2,),
    "_ROUNDS": (0,),
    "_WHITENING_FLOOR": (0.03, 1.0),
}


def accuracy(train: list, test: list) -> float:
    state, moments = patches.learn_filters(train[0][0]), None
    for images, labels in train:
        moments = with_classes(moments, patches.patch_features(state, images), labels)
    images, labels = map(torch.cat, zip(*test, strict=True))
    answers = scores(discriminant(moments), patches.patch_features(state, images)).argmax(1)
    return float((answers == labels).float().mean())


if __name__ == "__main__":
    settings = {"scenario": "split-cifar10", "data_dir": sys.argv[1], "validate": True, "train_size": 4096}
    pixels = (scenario := build_scenario(resolve(settings))).loader()
    train = [(pixels(task.train().images), task.train().labels) for task in scenario.tasks]
    test = [(pixels(task.test.images), task.test.labels) for task in scenario.tasks]
    for name, values in TRIALS.items():
        for value in values:
            with mock.patch.object(patches, name, value):
                print(f"{name} = {value}: {accuracy(train, test):.3f}", flush=True)
