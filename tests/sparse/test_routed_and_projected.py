"""The two variants that do not forget."""

import pytest
import torch
from sparse_support import KINDS, assert_same, network, score, sgd, task, train
from torch import nn

import growkit


def routed(kind="mlp", **options):
    model = KINDS[kind][0]()
    return growkit.RoutedSparseGrow(model, sgd(model), density=0.25, ramp_steps=30, router_rank=2, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"inherit": True}, {"features": "network"}])
def test_every_earlier_network_comes_back_through_growth(kind, options):
    sparse, tasks, outputs = routed(kind, **options), [task(n, KINDS[kind][1]) for n in range(3)], []
    for number, data in enumerate(tasks):
        train(sparse, data)
        if number == 1:
            sparse.expand(data[0], 2, init="random")
            train(sparse, data, 40)
        sparse.end_task([data])
        outputs.append(sparse.export().task_logits(number, data[0]))
        sparse.expand(data[0], 3)
    model = sparse.export()
    for number, data in enumerate(tasks):
        torch.testing.assert_close(model.task_logits(number, data[0]), outputs[number])
        assert (model.route(data[0]) == number).float().mean() > (0.7 if "features" in options else 0.99)
        assert score(model, data) > 0.7


def test_the_route_is_the_network_that_was_trained():
    sparse = routed("conv", inherit=True)
    for number in range(2):
        data = task(number, (2, 4, 4))
        train(sparse, data)
        sparse.end_task([data])
        torch.testing.assert_close(sparse.export().task_logits(number, data[0]), sparse.model.eval()(data[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_routed_model_saves_loads_and_looks_at_one_image_at_a_time(kind, tmp_path):
    sparse, (build, shape) = routed(kind), KINDS[kind]
    for number in range(2):
        train(sparse, task(number, shape))
        sparse.end_task([task(number, shape)])
        sparse.expand(task(0, shape)[0], 2)
    model, x = sparse.export(), torch.stack([task(n % 2, shape)[0][n] for n in range(7)])
    torch.testing.assert_close(model.train()(x), torch.cat([model(image[None]) for image in x]))
    assert model(x[:0]).shape == (0, 4)
    growkit.save(model, tmp_path / "model.safetensors")
    sparse.save(tmp_path / "state.safetensors")
    for name in ("model", "state"):
        torch.testing.assert_close(growkit.load(tmp_path / f"{name}.safetensors", model=build())(x), model(x))


def test_pretrained_and_fixed_weights_belong_to_every_route():
    sparse = routed()
    sparse.model[0].requires_grad_(False)
    sparse.preserve(0.5, skip=["0", "4"])
    fixed, shared = sparse.model[0].weight.clone(), sparse.preserved["2.weight"]
    values = sparse.model[2].weight[shared]
    for number in range(2):
        train(sparse, task(number))
        sparse.end_task([task(number)])
    for network_ in (sparse.model, sparse.export().network):
        assert_same(network_[0].weight, fixed)
        assert_same(network_[2].weight[shared], values)
    assert min(score(sparse.export(), task(number)) for number in range(2)) > 0.9


def test_the_router_keeps_statistics_and_no_samples():
    sizes = []
    for size in (64, 640):
        sparse = routed()
        train(sparse, task(0), 30)
        sparse.end_task([task(0, size=size)])
        sizes.append(sum(tensor.numel() for tensor in sparse.export().router.buffers()))
    assert sizes[0] == sizes[1] < 64 * 20 / 4


def test_what_would_break_a_route_is_refused():
    sparse = routed()
    with pytest.raises(growkit.GrowkitError, match="no task has ended"):
        sparse.export()
    with pytest.raises(growkit.GrowkitError, match="needs statistics"):
        sparse.end_task()
    train(sparse, task(0))
    sparse.end_task([task(0)])
    with pytest.raises(growkit.GrowkitError, match="and its head only"):
        sparse.expand(task(0)[0], strategy="depth")


def drift(kind, make, softness, grows=False):
    """How far the first task's outputs move while a second one is learned."""
    torch.manual_seed(0)
    build, shape = KINDS[kind]
    model, first, second = build(), task(0, shape), task(1, shape)
    sparse = growkit.ProjectedSparseGrow(model, make(model), softness=softness)
    train(sparse, first)
    sparse.end_task([first])
    before = model.eval()(first[0])
    if grows:
        sparse.expand(first[0], 8)
        torch.testing.assert_close(model.eval()(first[0]), before)
    train(sparse, second, 100)
    assert score(model, second) > 0.9
    return (model.eval()(first[0]) - before).norm() / before.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [sgd, lambda m: torch.optim.AdamW(m.parameters(), 0.02)])
@pytest.mark.parametrize("grows", [False, True])
def test_projection_keeps_earlier_outputs_under_any_optimizer(kind, make, grows):
    assert drift(kind, make, 0.05, grows) < 0.6 * drift(kind, make, 1e9, grows)


def test_a_grouped_convolution_is_projected_by_its_own_patches():
    model = nn.Sequential(nn.Conv2d(4, 8, 2, stride=2, groups=2, bias=False), nn.Flatten(), nn.Linear(8, 4))
    sparse, old = growkit.ProjectedSparseGrow(model, sgd(model), softness=1e-3), torch.randn(3, 4, 2, 2)
    sparse.end_task([old])
    before, weight = model[0](old), model[0].weight.clone()
    train(sparse, task(1, (4, 2, 2)), 10)
    assert (model[0].weight - weight).abs().max() > 0.05
    torch.testing.assert_close(model[0](old), before, atol=5e-3, rtol=0)


def test_new_units_are_silent_on_earlier_tasks():
    model, old = network(), torch.randn(5, 20)
    sparse = growkit.ProjectedSparseGrow(model, sgd(model), softness=1e-3)
    sparse.end_task([old])
    sparse.expand(old, 4)
    assert model[0](old)[:, 32:].abs().max() < 0.01 < model[0](torch.randn(5, 20))[:, 32:].abs().max()


def test_a_projected_model_grows_where_its_subspace_runs_low():
    model = network(8)
    sparse = growkit.ProjectedSparseGrow(model, sgd(model), softness=0.01, min_free=0.6)
    assert sparse.auto_expand(task(0)[0]) == []
    sparse.end_task([task(0)])
    assert sparse.free()["2.weight"] < 0.6
    sparse.auto_expand(task(0)[0])
    assert sparse.free()["2.weight"] >= 0.6
    with pytest.raises(growkit.GrowkitError, match="batches"):
        sparse.end_task()
