"""Routing by each task's own network, and the choice between routers."""

import pytest
import torch
from sparse_support import assert_same, convnet, score, sgd, task, train

import growkit
from growkit.sources.loading import read_extras
from growkit.sources.saving import write_checkpoint


def textures(number, seed=0):
    """Noise with a grain of its class's own. As in photographs, the pixels' means tell nothing."""
    generator, labels = torch.Generator().manual_seed(seed), 2 * number + torch.arange(256) % 2
    spreads = torch.tensor([[0.2, 1], [1, 0.2], [1, 3], [3, 1]])[labels]
    return torch.randn(256, 2, 4, 4, generator=generator) * spreads[:, :, None, None], labels


def learned(data, router="auto", tasks=2):
    torch.manual_seed(0)
    model = convnet()
    sparse = growkit.RoutedSparseGrow(
        model, sgd(model), density=0.4, ramp_steps=20, router=router, router_rank=0
    )
    for number in range(tasks):
        train(sparse, data(number), 40)
        sparse.end_task([data(number)])
    return sparse


def test_the_networks_route_what_pixels_cannot_and_held_out_data_says_so():
    def accuracy(router):
        model = learned(textures, router).export()
        return sum(score(model, textures(number, seed=1)) for number in range(2)) / 2

    assert accuracy("subspace") < 0.7 < 0.9 < min(map(accuracy, ("auto", "networks", "both")))


def test_the_networks_statistics_are_dropped_where_pixels_are_enough():
    sparse = learned(lambda number: task(number, (2, 4, 4)))
    assert not [key for key in sparse.state()[0] if "moments" in key or "discriminant" in key]


def test_routes_survive_growth_and_a_file_and_depend_on_one_image(tmp_path):
    sparse, x = learned(textures), torch.cat([textures(number, seed=1)[0][:6] for number in range(2)])
    before = sparse.export()(x)
    sparse.expand(x, 3)
    growkit.save(sparse.export(), tmp_path / "routed.safetensors")
    model = growkit.load(tmp_path / "routed.safetensors", convnet())
    torch.testing.assert_close(model(x), before)
    torch.testing.assert_close(torch.cat([model(image[None]) for image in x]), before)
    assert model(x[:0]).shape == (0, 4)


def test_a_saved_state_goes_on_to_the_same_router(tmp_path):
    first, second = learned(textures), learned(textures, tasks=0)
    first.save(tmp_path / "state.safetensors")
    second.load(tmp_path / "state.safetensors")
    first.optimizer.state.clear()
    for sparse in (first, second):
        train(sparse, task(0, (2, 4, 4)), 20)
        sparse.end_task([task(0, (2, 4, 4))])
    assert_same(second.state()[0], first.state()[0])
    assert len(first.routes.discriminants) == 2


def test_damaged_discriminants_and_an_unknown_router_are_refused(tmp_path):
    sparse = learned(textures, "networks")
    growkit.save(sparse.export(), tmp_path / "a.safetensors")
    extras, notes = read_extras(tmp_path / "a.safetensors")
    extras["routed/discriminant/0"] = extras["routed/discriminant/0"][1:]
    write_checkpoint(sparse.model, tmp_path / "b.safetensors", extras, notes)
    with pytest.raises(growkit.GrowkitError, match="routes of this model are damaged"):
        growkit.load(tmp_path / "b.safetensors", convnet())
    with pytest.raises(growkit.GrowkitError, match="unknown router"):
        learned(textures, "pixels")


def stripes(number, seed=0, count=200):
    """Stripes of a class's own direction, at any phase, in noise."""
    generator, labels = torch.Generator().manual_seed(seed), 2 * number + torch.arange(count) % 2
    rows, columns = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    waves = 1.5 * torch.stack([rows, columns, rows + columns, rows - columns])[labels % 4]
    images = (waves + 6.3 * torch.rand(count, 1, 1, generator=generator)).sin()
    return images[:, None] + torch.randn(count, 2, 12, 12, generator=generator), labels


def blind():
    """It sees one pixel at a time, and so no stripe."""
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(2, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    )


def on_stripes(tasks=2, scale=1, **options):
    torch.manual_seed(0)
    model = blind()
    sparse = growkit.RoutedSparseGrow(model, sgd(model), density=0.4, ramp_steps=2, router_rank=0, **options)
    for number in range(tasks):
        train(sparse, (data := stripes(number)), 4)
        sparse.end_task([(scale * data[0], data[1])])
    return sparse


@pytest.mark.parametrize("scale", [1, 255, 0.01])
def test_patches_route_and_answer_where_the_networks_and_the_pixels_fail(scale):
    model = on_stripes(scale=scale).export()
    for number in range(2):
        x, y = stripes(number, seed=1)
        alone = model.masked(number, model.task_logits(number, scale * x)).argmax(1)
        assert (alone == y).float().mean() < 0.7 < 0.95 < score(model, (scale * x, y))


def test_the_subspace_router_reads_no_patches():
    assert not on_stripes(router="subspace").export().routes().patches


def test_a_network_that_has_learned_its_task_answers_alone():
    model, (x, _) = learned(lambda number: task(number, (2, 4, 4)), tasks=1).export(), task(0, (2, 4, 4))
    assert torch.equal(model(x), model.task_logits(0, x))


def test_a_network_that_has_not_learned_is_no_worse_than_the_subspace_router():
    torch.manual_seed(0)
    model, data = convnet(), task(0, (2, 4, 4))
    sparse = growkit.RoutedSparseGrow(model, torch.optim.SGD(model.parameters(), 0), router="subspace")
    train(sparse, data, 1)
    sparse.end_task([data])
    model = sparse.export()
    alone = (model.task_logits(0, data[0]).argmax(1) == data[1]).float().mean()
    assert alone < 0.6 < 0.9 < score(model, data)


def test_patches_survive_growth_and_files_and_take_any_image(tmp_path):
    first, second, x = on_stripes(), on_stripes(tasks=0), stripes(1, seed=1, count=6)[0]
    before = first.export()(x)
    first.expand(x, 3)
    growkit.save(first.export(), tmp_path / "routed.safetensors")
    model = growkit.load(tmp_path / "routed.safetensors", blind())
    torch.testing.assert_close(torch.cat([model(image[None]) for image in x]), before, atol=1e-2, rtol=1e-3)
    larger = torch.nn.functional.interpolate(x, scale_factor=2)
    assert torch.equal(model(larger).argmax(1), before.argmax(1))
    assert model(x[:0]).shape == (0, 4) and model(torch.zeros_like(x)).isfinite().all()
    first.save(tmp_path / "state.safetensors")
    second.load(tmp_path / "state.safetensors")
    for sparse in (first, second):
        # Too few to hold any out.
        sparse.end_task([stripes(0, count=4)])
    assert_same(second.state()[0], first.state()[0])
    assert len(first.routes.patches["discriminant"]) == 6


def test_damaged_patches_are_refused(tmp_path):
    growkit.save((sparse := on_stripes()).export(), tmp_path / "a.safetensors")
    extras, notes = read_extras(tmp_path / "a.safetensors")
    extras["routed/patch/filters"] = extras["routed/patch/filters"][1:]
    write_checkpoint(sparse.model, tmp_path / "b.safetensors", extras, notes)
    with pytest.raises(growkit.GrowkitError, match="routes of this model are damaged"):
        growkit.load(tmp_path / "b.safetensors", blind())
