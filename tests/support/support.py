"""What the tests of the pipeline share."""

import copy
from itertools import pairwise

import torch
from checks import dead_channels, output_difference, randomise
from torch import nn

import growkit
from growkit.trace.example import Example


class Net(nn.Module):
    """A model written in one expression: `Net(lambda m, x: m.b(m.a(x)), a=..., b=...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def mlp(*widths):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def small_cnn():
    return nn.Sequential(
        *(conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 6), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5)),
    )


def images(channels=3, side=8, batch=4):
    return torch.randn(batch, channels, side, side)


def held_groups(grown):
    """Reasons by group name, apart from the model's own inputs and outputs."""
    return {g.name: g.held for g in growkit.report(grown).groups if g.held and g.cause != "interface"}


def same_state(a, b):
    return a.keys() == b.keys() and all(a[k].dtype == b[k].dtype and torch.equal(a[k], b[k]) for k in a)


def check_growth(model, inputs, held=(), tolerance=1e-9, **options):
    """Grow in float64: exact on unseen inputs, alive, the original untouched, and just `held` held."""
    example = Example.of(inputs).to(torch.float64)
    model = randomise(model.double(), example)
    before = copy.deepcopy(model.state_dict())
    grown = growkit.expand(model, example, **{"channels": 3, "strict": True, **options})
    assert type(grown).__name__ == type(model).__name__
    assert grown.state_dict().keys() == before.keys()
    assert same_state(model.state_dict(), before)
    assert sorted(held_groups(grown)) == sorted(held), held_groups(grown)
    assert sum(p.numel() for p in grown.parameters()) > sum(p.numel() for p in model.parameters())
    assert output_difference(model, grown, example.fresh(7)) <= tolerance
    state = copy.deepcopy(grown.state_dict())
    assert dead_channels(grown, example) == []
    grown.load_state_dict(state)
    return grown
