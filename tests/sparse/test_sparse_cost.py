"""What a sparse step asks of the device: few operations, and no value."""

from collections import Counter
from itertools import pairwise, product

import pytest
import torch
from sparse_support import assert_same, convnet, sgd, task, train, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import growkit
from growkit.models import ResNet18
from growkit.sparse.thresholds import Thresholds

# Operations that read a value, or whose result's size depends on one.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}
SETTINGS = [
    {"threshold_mode": mode, **pressure}
    for mode in ("ramp", "learned")
    for pressure in ({"alpha": 0.01}, {"density": 0.3, "ramp_steps": 8})
]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **(kwargs or {}))


def operations(model, x, make=None):
    """Those of a step in the second task, with the optimizer's own batched as on a GPU."""
    optimizer, y = sgd(model, 1e-3, foreach=True), torch.arange(len(x)) % 4
    sparse = make and make(model, optimizer)

    def step():
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(x), y) + (sparse.penalty() if sparse else 0)).backward()
        optimizer.step()

    step()
    if sparse:
        sparse.end_task([(x, y)])
    step()
    with Counting() as counting:
        step()
    return counting.counts


def layers(count):
    sizes = [20, *range(8, 8 + count)]
    blocks = ((nn.Linear(a, b), nn.BatchNorm1d(b)) for a, b in pairwise(sizes))
    return nn.Sequential(*(layer for block in blocks for layer in block))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_more_layers_add_no_operations_and_none_waits(settings):
    def extra(count):
        x = torch.randn(8, 20)
        sparse = operations(layers(count), x, lambda *both: growkit.SparseGrow(*both, **settings))
        assert not WAITING & sparse.keys()
        # Frozen norms train as they predict.
        return sparse - operations(layers(count).eval(), x)

    assert extra(2) == extra(7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [*product((growkit.SparseGrow, growkit.RoutedSparseGrow), SETTINGS), (growkit.ProjectedSparseGrow, {})],
)
def test_a_step_of_a_resnet_has_few_more_operations_than_a_dense_one(kind, settings):
    x = torch.randn(4, 1, 8, 8)
    sparse = operations(ResNet18(1, 4, 2), x, lambda *both: kind(*both, **settings))
    assert not WAITING & sparse.keys()
    assert sparse.total() <= 1.3 * operations(ResNet18(1, 4, 2), x).total()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_layout_and_the_batches_of_weights_make_no_difference(settings, monkeypatch):
    def two_tasks(layout):
        torch.manual_seed(0)
        model = convnet().double().to(memory_format=layout)
        sparse = growkit.SparseGrow(model, sgd(model), **settings)
        for number in range(2):
            x, y = task(number, (2, 4, 4))
            train(sparse, (x.double(), y), 8)
            sparse.end_task()
        return weights(model), sparse.preserved

    expected = two_tasks(torch.contiguous_format)
    monkeypatch.setattr(growkit.sparse.sparsegrow, "_BATCH_ENTRIES", 200)
    torch.testing.assert_close(two_tasks(torch.channels_last), expected)


@torch.no_grad()
def test_thresholds_reach_their_entries_alike_by_broadcasting_and_by_repeating():
    def pruned(repeats):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(3, 5, 2))
        pruners = list(growkit.SparseGrow(model, sgd(model)).pruners.values())
        batch = Thresholds(pruners, 0)
        batch.threshold.uniform_(0, 0.2)
        batch.young = torch.zeros_like(batch.free) if repeats else None
        batch.apply()
        assert all(0 < pruner.parameter.count_nonzero() < pruner.parameter.numel() for pruner in pruners)
        return weights(model)

    assert_same(pruned(True), pruned(False))
