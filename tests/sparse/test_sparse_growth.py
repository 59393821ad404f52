"""Masks and thresholds through growth, by hand and automatic."""

import pytest
import torch
from sparse_support import assert_same, network, score, sgd, task, train, weights
from torch import nn

import growkit


def trained(width=32, **options):
    model = network(width)
    sparse = growkit.SparseGrow(model, sgd(model), **(options or {"density": 0.3, "ramp_steps": 20}))
    train(sparse, task(0), 40)
    return model, sparse


def test_growth_is_exact_and_carries_thresholds():
    model, sparse = trained(alpha=3e-3)
    x, thresholds = task(0)[0], sparse.thresholds["2.weight"]
    before = model(x)
    report = sparse.expand(x, 3)
    torch.testing.assert_close(model(x), before)
    assert report.parameters_after == sum(p.numel() for p in model.parameters())
    assert_same(sparse.thresholds["2.weight"], torch.cat([thresholds, torch.zeros(3)]))
    assert list(sparse.preserved) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("options", [{"alpha": 3e-3}, {"density": 0.3, "ramp_steps": 20}])
def test_entries_that_were_never_trained_stay_free(options):
    model, sparse = trained(**options)
    sparse.expand(task(0)[0], 3)
    sparse.end_task()
    assert model[0].weight[32:].all()
    assert not sparse.preserved["0.weight"][32:].any()
    assert sparse.preserved["0.bias"].tolist() == [True] * 32 + [False] * 3


def test_a_layer_that_no_task_has_used_stays_free():
    model = nn.ModuleList([network(), network()])
    sparse = growkit.SparseGrow(model, sgd(model), alpha=1.0)
    unused = weights(model[1])
    (model[0](task(0)[0]).sum() + sparse.penalty()).backward()
    sparse.optimizer.step()
    sparse.end_task()
    assert_same(weights(model[1]), unused)
    assert all(
        mask.any() == name.startswith("0.") for name, mask in sparse.preserved.items() if "bias" in name
    )


@pytest.mark.parametrize("mode", ["ramp", "learned"])
def test_the_zeros_of_exact_growth_can_learn_under_high_thresholds(mode):
    _, sparse = trained(alpha=1e-5, threshold_mode=mode)
    sparse.pruners["4.weight"].threshold.detach().fill_(0.3)
    sparse.expand(task(0)[0], 4)
    train(sparse, task(1), 3)
    sparse.end_task()
    assert sparse.preserved["4.weight"][:, 32:].any()


def test_a_warm_up_leaves_new_channels_sparse():
    _, sparse = trained()
    sparse.expand(task(0)[0], 8)
    train(sparse, task(0), 40)
    sparse.end_task()
    assert 0.1 < sparse.preserved["0.weight"][32:].float().mean() < 0.5


def test_growth_lets_a_full_model_learn_again():
    scores = []
    for grows in (False, True):
        model, sparse = trained(8, density=1.0, ramp_steps=1)
        sparse.end_task()
        if grows:
            sparse.expand(task(0)[0], 16)
            train(sparse, task(1))
        else:
            with pytest.warns(UserWarning, match="almost no weight is free"):
                train(sparse, task(1))
        scores.append(score(model, task(1)))
    assert scores[0] < 0.6 < 0.95 < scores[1]


def test_auto_expand_waits_until_capacity_is_short_and_then_restores_it():
    model, sparse = trained()
    sparse.end_task()
    assert sparse.auto_expand(task(0)[0]) == []
    train(sparse, task(1), 40)
    sparse.end_task()
    before = model(task(0)[0])
    assert len(sparse.auto_expand(task(0)[0])) == 2
    assert not sparse.shortages()
    torch.testing.assert_close(model(task(0)[0]), before)


def test_auto_expand_widens_only_the_group_of_the_full_layer():
    model = network()
    sparse = growkit.SparseGrow(model, sgd(model), density=0.2)
    sparse.preserve(0.95, skip=["2", "4"])
    sparse.auto_expand(task(0)[0])
    assert (model[0].out_features, model[2].out_features) == (44, 32)


@pytest.mark.parametrize("room", [0, 100, 300])
def test_auto_expand_stays_within_its_budget(room):
    model = network()
    sparse, size = (
        growkit.SparseGrow(model, sgd(model), density=0.4),
        sum(p.numel() for p in model.parameters()),
    )
    sparse.preserve()
    sparse.auto_expand(task(0)[0], size + room)
    assert room - 53 < sum(p.numel() for p in model.parameters()) - size <= room


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1e-4, "density": 0.1}, "not both"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"density": 10}, "density must be"),
        ({"threshold_mode": "soft"}, "unknown threshold mode"),
    ],
)
def test_bad_settings_are_refused(options, message):
    model = network()
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.SparseGrow(model, sgd(model), **options)


def test_another_models_optimizer_and_unknown_growth_options_are_refused():
    with pytest.raises(growkit.GrowkitError, match="none of this model"):
        growkit.SparseGrow(network(), sgd(network()))
    with pytest.raises(growkit.GrowkitError, match="takes no chanels"):
        trained()[1].expand(task(0)[0], chanels=2)
