"""Frozen means bit-identical."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_support import (
    KINDS,
    assert_same,
    convnet,
    network,
    preserved_bytes,
    score,
    sgd,
    task,
    train,
    weights,
)
from torch import nn

import growkit

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.05),
    "nesterov": partial(
        torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.05, nesterov=True, foreach=True
    ),
    "adam": partial(torch.optim.Adam, lr=0.01, weight_decay=0.05),
    "adamw": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.3),
    "fused": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.3, fused=True),
}
GROWTHS = [{"channels": 3}, {"channels": 2, "init": "random"}, {"strategy": "lateral"}, {"strategy": "depth"}]


@given(
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    kind=st.sampled_from(list(KINDS)),
    mode=st.sampled_from(["ramp", "learned"]),
    pressure=st.sampled_from([{"alpha": 0.05}, {"density": 0.3, "ramp_steps": 2}]),
    actions=st.lists(st.sampled_from(["train", "end", *GROWTHS]), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
@pytest.mark.filterwarnings("ignore:almost no weight")
def test_preserved_weights_keep_their_bits_through_growth(optimizer, kind, mode, pressure, actions, seed):
    torch.manual_seed(seed)
    build, shape = KINDS[kind]
    model, data = build(), task(seed, shape)
    sparse = growkit.SparseGrow(
        model, OPTIMIZERS[optimizer](model.parameters()), threshold_mode=mode, **pressure
    )
    train(sparse, data, 3)
    sparse.end_task()
    kept = preserved_bytes(sparse)
    assert kept
    for action in [*actions, "train"]:
        if action == "end":
            sparse.end_task()
            kept = preserved_bytes(sparse)
        elif action == "train":
            train(sparse, task(seed + 1, shape), 3)
        else:
            sparse.expand(data[0][:8], **action)
        assert preserved_bytes(sparse) == kept


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_negative_zero_and_nan_gradients_leave_no_trace(dtype):
    model, (x, y) = network().to(dtype), task(0)
    model[0].weight.detach()[0, :3] = -0.0
    sparse = growkit.SparseGrow(model, sgd(model, weight_decay=0.1))
    sparse.preserve()
    sparse.expand(x.to(dtype), 4)
    kept = preserved_bytes(sparse)
    train(sparse, (x.to(dtype) * torch.nan, y), 2)
    assert preserved_bytes(sparse) == kept


def test_muon_mixes_entries_and_still_moves_no_preserved_one():
    model = nn.Sequential(nn.Linear(20, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
    sparse = growkit.SparseGrow(model, torch.optim.Muon(model.parameters(), 0.02))
    sparse.preserve(0.5)
    kept = preserved_bytes(sparse)
    train(sparse, task(0), 30)
    assert preserved_bytes(sparse) == kept
    assert score(model, task(0)) > 0.9


def test_gradients_are_gated_before_the_user_clips_them():
    model, (x, y) = network(), task(0)
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve(0.5)
    nn.functional.cross_entropy(model(x), y).backward()
    mask = sparse.preserved["0.weight"]
    assert not model[0].weight.grad[mask].any()
    assert model[0].weight.grad[~mask].any()


@pytest.mark.parametrize("freeze", [True, False])
def test_running_statistics_stand_still_unless_asked(freeze):
    model = convnet()
    sparse = growkit.SparseGrow(model, sgd(model), density=0.3, ramp_steps=5, freeze_statistics=freeze)
    train(sparse, task(0, (2, 4, 4)), 10)
    sparse.end_task()
    before = model[1].running_mean.clone()
    sparse.expand(task(0, (2, 4, 4))[0], 2)
    train(sparse, task(1, (2, 4, 4)), 10)
    assert torch.equal(model[1].running_mean[:8], before) == freeze


def test_a_pretrained_model_kept_whole_learns_in_its_new_channels_only():
    model, data = network(), task(1)
    before = weights(model)
    sparse = growkit.SparseGrow(model, sgd(model, weight_decay=0.01))
    sparse.preserve()
    sparse.expand(data[0], 16)
    train(sparse, data)
    assert_same(model[2].weight[:32, :32], before["2.weight"])
    assert_same(model[4].bias, before["4.bias"])
    assert score(model, data) > 0.95


def test_a_pretrained_model_is_pruned_to_a_density_but_for_skipped_layers():
    model = network()
    before = weights(model)
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve(0.25, skip="4")
    mask = sparse.preserved["2.weight"]
    assert mask.sum() == 256
    assert before["2.weight"][mask].abs().min() >= before["2.weight"][~mask].abs().max()
    assert not model[2].weight[~mask].any()
    assert not sparse.preserved["4.weight"].any()
    assert_same(model[4].weight, before["4.weight"])


def test_a_group_that_would_rescale_a_preserved_norm_is_held():
    model = nn.Sequential(nn.Linear(20, 16), nn.LayerNorm(16), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 4))
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve()
    kept = preserved_bytes(sparse)
    sparse.expand(task(0)[0], 4)
    assert (model[0].out_features, model[2].out_features) == (16, 16)
    assert preserved_bytes(sparse) == kept


def test_closing_gives_the_model_back():
    model = convnet()
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve()
    before = weights(model)
    sparse.close()
    train(sparse, task(0, (2, 4, 4)), 2)
    assert not any(
        torch.equal(model.state_dict()[key], before[key]) for key in ("0.weight", "1.running_mean")
    )


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["ramp", "learned"])
def test_a_step_on_cuda_never_waits_for_the_device(mode):
    model, data = network().cuda(), [tensor.cuda() for tensor in task(0)]
    sparse = growkit.SparseGrow(model, sgd(model, fused=True), threshold_mode=mode)
    sparse.preserve(0.5)
    train(sparse, data, 1)
    kept = preserved_bytes(sparse)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(sparse, data, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert preserved_bytes(sparse) == kept
