"""Small tasks and a user's loop."""

import torch
from torch import nn


def task(number, shape=(20,), classes=4, size=256):
    """Classes are clouds around centres of the task's own."""
    generator = torch.Generator().manual_seed(number)
    centres = torch.randn(classes, *shape, generator=generator) * 1.5
    labels = torch.arange(size) % classes
    return centres[labels] + torch.randn(size, *shape, generator=generator) * 0.5, labels


def network(width=32):
    return nn.Sequential(
        nn.Linear(20, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
    )


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)),
    )


KINDS = {"mlp": (network, (20,)), "conv": (convnet, (2, 4, 4))}


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, **options)


def train(sparse, data, steps=60):
    x, y = data
    sparse.model.train()
    for step in range(steps):
        rows = slice(step * 32 % len(x), step * 32 % len(x) + 32)
        loss = nn.functional.cross_entropy(sparse.model(x[rows]), y[rows]) + sparse.penalty()
        sparse.optimizer.zero_grad()
        loss.backward()
        sparse.optimizer.step()


@torch.no_grad()
def score(model, data):
    return (model.eval()(data[0]).argmax(1) == data[1]).float().mean().item()


def preserved_bytes(sparse):
    """Growth keeps the order of old entries, so this is comparable across it."""
    return {
        name: sparse.core.get_parameter(name).detach()[mask].view(torch.uint8).tolist()
        for name, mask in sparse.preserved.items()
        if mask.any()
    }


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
