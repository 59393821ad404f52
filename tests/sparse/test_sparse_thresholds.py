"""The two modes of the thresholds, against their formulas."""

import pytest
import torch
from sparse_support import network, score, sgd, task, train
from torch import nn

import growkit
from growkit.sparse.thresholds import Thresholds


class Step(torch.autograd.Function):
    """The mask of Dynamic Sparse Training, written out plainly."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        size = context.saved_tensors[0].abs()
        return gradient * torch.where(size <= 0.4, 2 - 4 * size, torch.where(size <= 1, 0.4, 0.0))


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Linear(20, 6), (9, 20), 0),
        (nn.Conv2d(3, 6, 3), (9, 3, 5, 5), 0),
        (nn.ConvTranspose1d(4, 6, 3), (9, 4, 5), 1),
    ],
)
def test_learned_threshold_gradients_match_autograd(layer, shape, axis):
    layer, x, alpha, rate = layer.double(), torch.randn(shape).double(), 0.03, 1e-3
    # Wide enough to reach all three parts of the stand-in derivative.
    latent = layer.weight.detach().normal_(std=0.9).clone()
    sparse = growkit.SparseGrow(
        layer, torch.optim.SGD(layer.parameters(), rate), alpha, threshold_mode="learned"
    )
    pruner = sparse.pruners["weight"]
    shape = [6 if index == axis else 1 for index in range(latent.ndim)]
    start = pruner.threshold.uniform_(0.1, 0.5).view(shape).clone().requires_grad_()
    with torch.no_grad():
        Thresholds([pruner], 0).apply()
    masked = latent * Step.apply(latent.abs() - start)
    torch.testing.assert_close(layer.weight, masked)
    output = torch.func.functional_call(layer, {"weight": masked, "bias": layer.bias.detach()}, (x,))
    (output.square().mean() + alpha * (-start).exp().sum()).backward()

    (layer(x).square().mean() + sparse.penalty()).backward()
    sparse.optimizer.step()
    torch.testing.assert_close(
        (start.detach().flatten() - sparse.thresholds["weight"]) / rate, start.grad.flatten()
    )


@pytest.mark.parametrize("make", [lambda m: sgd(m, 0.01), lambda m: torch.optim.Adam(m.parameters(), 0.01)])
def test_ramp_thresholds_rise_by_alpha_times_rate_over_one_minus_momentum(make):
    model = network()
    sparse = growkit.SparseGrow(model, make(model), alpha=1e-3)
    train(sparse, task(0), 100)
    before = sparse.thresholds["0.weight"]
    train(sparse, task(0), 10)
    torch.testing.assert_close(
        sparse.thresholds["0.weight"] - before, torch.full((32,), 1e-3), rtol=0.02, atol=0
    )
    assert not ((model[0].weight != 0) & (model[0].weight.abs() <= before[:, None])).any()
    assert 0.5 < sparse.keep_ratio() < 0.99
    sparse.end_task()
    assert not sparse.thresholds["0.weight"].any()


def test_the_penalty_is_the_papers_and_nothing_is_pruned_without_it():
    model, (x, y) = network(), task(0)
    sparse = growkit.SparseGrow(model, sgd(model), alpha=0.5)
    assert sparse.penalty().item() == pytest.approx(0.5 * (32 + 32 + 4))
    nn.functional.cross_entropy(model(x), y).backward()
    sparse.optimizer.step()
    assert sparse.keep_ratio() == 1


def test_a_learned_layer_that_is_all_but_empty_starts_again():
    model = network()
    sparse = growkit.SparseGrow(model, sgd(model), threshold_mode="learned")
    sparse.pruners["2.weight"].threshold.detach().fill_(5)
    train(sparse, task(0), 1)
    assert not sparse.thresholds["2.weight"].any()
    train(sparse, task(0), 1)
    assert (model[2].weight != 0).float().mean() > 0.9


@pytest.mark.parametrize("mode", ["ramp", "learned"])
@pytest.mark.parametrize("pressure", [{"alpha": 0.01}, {"density": 0.2, "ramp_steps": 40}])
@pytest.mark.parametrize("make", [sgd, lambda m: torch.optim.Adam(m.parameters(), 0.02)])
def test_later_tasks_are_learned_from_weights_that_were_pruned_to_zero(mode, pressure, make):
    model = network(64)
    sparse = growkit.SparseGrow(model, make(model), threshold_mode=mode, **pressure)
    for number in range(3):
        train(sparse, task(number), 80)
        sparse.end_task()
        assert score(model, task(number)) > 0.9
        if "density" in pressure:
            assert sparse.free()["0.weight"] == pytest.approx(1 - 0.2 * (number + 1), abs=0.02)


def test_a_unit_that_was_pruned_whole_comes_back():
    model = network()
    for weight in (model[0].weight[:4], model[0].bias[:4], model[2].weight[:, :4]):
        weight.detach().zero_()
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve(0.5)
    train(sparse, task(0), 5)
    assert model[2].weight[:, :4].any()


def thresholds_after(step):
    torch.manual_seed(0)
    model, (x, y) = network(), task(0)
    sparse = growkit.SparseGrow(model, sgd(model), 0.02, threshold_mode="learned")
    for _ in range(5):
        sparse.optimizer.zero_grad()
        step(
            sparse,
            lambda rows=slice(None): nn.functional.cross_entropy(model(x[rows]), y[rows]) + sparse.penalty(),
        )
    return sparse.thresholds


def plain(sparse, loss):
    loss().backward()
    sparse.optimizer.step()


def accumulated(sparse, loss):
    for rows in (slice(128), slice(128, None)):
        (loss(rows) / 2).backward()
    sparse.optimizer.step()


def scaled(sparse, loss):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss()).backward()
    scaler.step(sparse.optimizer)


def with_closure(sparse, loss):
    sparse.optimizer.step(lambda: loss().backward())


def under_autocast(sparse, loss):
    with torch.autocast("cpu", torch.bfloat16):
        value = loss()
    value.backward()
    sparse.optimizer.step()


@pytest.mark.parametrize("step", [accumulated, scaled, with_closure, under_autocast])
def test_other_ways_to_step_give_the_same_thresholds(step):
    tolerance = 3e-3 if step is under_autocast else 1e-6
    torch.testing.assert_close(thresholds_after(step), thresholds_after(plain), rtol=0, atol=tolerance)


def test_the_head_rows_of_classes_still_to_come_stay_empty():
    model, (x, y) = network(), task(0)
    nn.init.zeros_(model[4].weight)
    sparse = growkit.SparseGrow(model, sgd(model))
    sparse.preserve(0.5, skip="4")
    nn.functional.cross_entropy(model(x)[:, :2], y % 2).backward()
    sparse.optimizer.step()
    assert model[4].weight.any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("mode", ["ramp", "learned"])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_fused_optimizer_under_a_scaler_moves_thresholds_as_a_plain_one_and_skips_alike(
    mode, unscales_first
):
    def thresholds(factors, scaler):
        torch.manual_seed(0)
        model, (x, y) = network(), task(0)
        sparse = growkit.SparseGrow(model, sgd(model, fused=True), 0.02, threshold_mode=mode)
        for index, factor in enumerate(factors):
            if index == 2:
                sparse.expand(x, 2)
            sparse.optimizer.zero_grad()
            scaler.scale(nn.functional.cross_entropy(model(x), y) * factor + sparse.penalty()).backward()
            if unscales_first:
                scaler.unscale_(sparse.optimizer)
            scaler.step(sparse.optimizer)
            scaler.update()
        return sparse.thresholds, [pruner.young_threshold for pruner in sparse.pruners.values()]

    torch.testing.assert_close(
        thresholds([1, 1, 1, torch.inf, 1], torch.amp.GradScaler("cpu", init_scale=512)),
        thresholds([1, 1, 1, 1], torch.amp.GradScaler("cpu", enabled=False)),
    )
