"""What makes SparseGrow work with small layers and BatchNorm, each beside the literal method."""

import pytest
import torch
from sparse_support import assert_same, convnet, network, score, sgd, task, train, weights
from torch import nn

import growkit
from growkit.models import ResNet18

SHAPE = (2, 4, 4)


@pytest.mark.parametrize(("literal", "small", "large"), [(False, 29, 1049), (True, 3, 1049)])
def test_a_small_layer_keeps_more_than_the_density(literal, small, large):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(32, 819), nn.Linear(819, 64))
    sparse = growkit.SparseGrow(model, sgd(model, 1e-3), density=0.02, ramp_steps=2, literal=literal)
    train(sparse, task(0, SHAPE), 2)
    sparse.end_task()
    assert sparse.preserved["0.weight"].sum() == small
    assert sparse.preserved["3.weight"].sum() == pytest.approx(large, abs=1)


def test_a_wide_mlp_learns_bit_for_bit_as_under_the_literal_method():
    def learned(literal):
        torch.manual_seed(0)
        model = network(64)
        sparse = growkit.SparseGrow(model, sgd(model), density=0.2, ramp_steps=5, literal=literal)
        for number in range(2):
            train(sparse, task(number), 10)
            sparse.end_task([task(number)])
        return weights(model)

    assert_same(learned(False), learned(True))


@pytest.mark.parametrize("kind", [growkit.SparseGrow, growkit.RoutedSparseGrow])
def test_statistics_are_those_of_the_pruned_weights_even_from_a_loader_sorted_by_class(kind):
    model, (x, y) = convnet(), task(0, SHAPE)
    options = {"inherit": True} if kind is growkit.RoutedSparseGrow else {}
    sparse = kind(model, sgd(model), density=0.2, ramp_steps=10, **options)
    train(sparse, (x, y), 10)
    sparse.end_task((x[y == label], y[y == label]) for label in range(4))
    exported = sparse.export()
    torch.optim.swa_utils.update_bn([x], fresh := getattr(exported, "network", exported))
    alive = fresh[4].running_var > 1e-6
    torch.testing.assert_close(model[4].running_var[alive], fresh[4].running_var[alive], rtol=0.05, atol=0)
    assert model.training and model[1].momentum == 0.1


def test_a_norm_that_the_user_has_fixed_keeps_its_statistics():
    model = convnet()
    model[1].requires_grad_(False)
    sparse = growkit.SparseGrow(model, sgd(model), density=0.2, ramp_steps=3)
    train(sparse, task(0, SHAPE), 3)
    before = weights(model)
    sparse.end_task([task(0, SHAPE)])
    assert_same(model[1].running_var, before["1.running_var"])
    assert not torch.equal(model[4].running_var, before["4.running_var"])


def test_a_dead_channel_is_drawn_again_without_a_huge_gain_and_is_unchanged_until_then():
    model, (x, y) = convnet(), task(0, SHAPE)
    sparse = growkit.SparseGrow(model, sgd(model), density=0.3, ramp_steps=5)
    train(sparse, (x, y), 5)
    model[0].weight.detach()[0] = 0
    sparse.end_task([x])
    torch.testing.assert_close(model[:2].eval()(x)[:, 0], model[1].bias[0].expand(256, 4, 4))
    train(sparse, task(1, SHAPE), 1)
    assert 0 < model[:2].eval()(x)[:, 0].std() < 5


@pytest.mark.parametrize("kind", [growkit.SparseGrow, growkit.ProjectedSparseGrow])
def test_a_resnet_stays_finite_under_frozen_statistics_without_clipping(kind):
    def largest_weight(literal):
        torch.manual_seed(0)
        model = ResNet18(2, 4, width=4)
        options = {"density": 0.6, "ramp_steps": 10} if kind is growkit.SparseGrow else {}
        sparse = kind(model, sgd(model, 0.1), literal=literal, **options)
        train(sparse, task(0, (2, 16, 16)), 10)
        sparse.end_task([task(0, (2, 16, 16))])
        sparse.optimizer.param_groups[0]["lr"] = 1.0
        x, y = task(1, (2, 16, 16))
        train(sparse, (4 * x, y), 12)
        return model.conv1.weight.abs().max() + model.fc.weight.abs().max()

    assert largest_weight(False) < 5
    assert not largest_weight(True) < 5


def test_the_bound_on_a_step_is_the_same_under_a_loss_scale():
    def learned(scaler):
        torch.manual_seed(0)
        model, (x, y) = convnet(), task(0, SHAPE)
        sparse = growkit.SparseGrow(model, sgd(model, 1.0, fused=True))
        sparse.preserve(0.5)
        scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
        scaler.step(sparse.optimizer)
        return weights(model)

    torch.testing.assert_close(*(learned(torch.amp.GradScaler("cpu", enabled=on)) for on in (False, True)))


def halves(shape):
    x, y = task(0, shape)
    return (x[y < 2], y[y < 2]), (x[y >= 2], y[y >= 2])


@pytest.mark.parametrize("literal", [False, True])
def test_a_routed_network_answers_with_its_own_classes_only(literal, tmp_path):
    model = network()
    sparse = growkit.RoutedSparseGrow(model, sgd(model), density=0.3, ramp_steps=5, literal=literal)
    data = halves((20,))[0]
    train(sparse, data, 5)
    model[4].bias.detach()[3] = 100
    sparse.end_task([data])
    growkit.save(sparse.export(), tmp_path / "routed.safetensors")
    answers = growkit.load(tmp_path / "routed.safetensors", network())(data[0]).argmax(1)
    assert answers.unique().tolist() == ([3] if literal else [0, 1])


@pytest.mark.parametrize("grows", [False, True])
def test_a_projected_head_is_solved_for_old_and_new_classes_together(grows, tmp_path):
    def accuracy(literal):
        torch.manual_seed(0)
        first, second = (
            growkit.ProjectedSparseGrow(m, sgd(m), softness=0.01, literal=literal)
            for m in (convnet(), convnet())
        )
        old, new = halves(SHAPE)
        train(first, old)
        first.end_task([old])
        if grows:
            first.expand(old[0], 2)
        first.save(tmp_path / "state.safetensors")
        second.load(tmp_path / "state.safetensors")
        train(second, new, 3)
        second.end_task([new])
        return score(second.export(), task(0, SHAPE))

    assert accuracy(False) > 0.95 > 0.8 > accuracy(True)


def test_a_narrow_layer_without_open_directions_grows():
    def short(literal):
        model = nn.Sequential(nn.Linear(20, 6), nn.Linear(6, 4))
        sparse = growkit.ProjectedSparseGrow(model, sgd(model), min_free=0.05, softness=0.2, literal=literal)
        sparse.end_task([torch.randn(200, 20)])
        sparse.auto_expand(torch.randn(4, 20))
        return model[0].out_features

    assert short(False) > short(True) == 6
