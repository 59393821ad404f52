"""The models and growths of the pinned files. tools/pin_release.py writes them with a released growkit."""

import dataclasses
import inspect

import torch
from growkit.cli.main import growkit as command
from torch import nn

import growkit

NAMES = ("analyze", "carry", "expand", "load", "register_rule", "report", "save")
GROWTHS = {
    "widen": [{"channels": 2}],
    "split": [{"ratio": 2, "init": "split"}],
    "random": [{"channels": 1, "init": "random"}],
    "interface": [{"outputs": 2, "inputs": 1}],
    "lateral": [{"strategy": "lateral"}],
    "depth": [{"strategy": "depth"}],
    "chain": [{"channels": 1}, {"strategy": "lateral"}, {"strategy": "depth"}, {"channels": 2}],
}


def network():
    features = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(12, 4), nn.LayerNorm(4), nn.Linear(4, 2)).eval()


def train(model, optimizer, x):
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()


def interface():
    """The arguments of each function, the fields of what they return, and each command's options."""
    x = torch.randn(2, 2, 4, 4)
    graph, report = growkit.analyze(network(), x), growkit.report(growkit.expand(network(), x, 1))
    return {
        "names": growkit.__all__,
        "arguments": {
            name: [
                [p.name, p.kind.name, repr(p.default)]
                for p in inspect.signature(getattr(growkit, name)).parameters.values()
            ]
            for name in NAMES
        },
        "fields": {
            name: [field.name for field in dataclasses.fields(thing)]
            for name, thing in zip(
                ("graph", "group", "report", "change"),
                (graph, graph.groups[0], report, report.groups[0]),
                strict=True,
            )
        },
        "options": {
            name: {
                flag: [option.nargs, option.multiple, getattr(option, "is_flag", False)]
                for option in command.commands[name].params
                for flag in (*option.opts, *option.secondary_opts)
            }
            for name in ("expand", "inspect", "verify")
        },
    }
