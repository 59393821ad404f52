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
