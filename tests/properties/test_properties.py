"""What holds for every network that is built from supported operations."""

import copy
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from architectures import build, example, recipes
from checks import dead_channels, output_difference, randomise
from hypothesis import given
from hypothesis import strategies as st
from support import same_state

import growkit
from growkit.apply.tensors import old_part
from growkit.pipeline.history import history_of

amounts = st.integers(1, 5)
exact_inits = st.sampled_from(["preserve", "split"])


def trained(recipe):
    torch.manual_seed(0)
    x = example()
    return randomise(build(recipe), x), x


@given(recipes, amounts, st.sampled_from(["preserve", "split", "zero"]))
def test_outputs_are_preserved_and_the_original_is_untouched(recipe, channels, init):
    model, x = trained(recipe)
    state, text, random_state = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    grown = growkit.expand(model, x, channels, init=init, strict=True)
    assert same_state(model.state_dict(), state)
    assert repr(model) == text
    assert torch.equal(torch.get_rng_state(), random_state)
    assert {group.cause for group in growkit.report(grown).groups} <= {None, "interface", "no_fill"}
    assert output_difference(model, grown, example()) < 1e-9
    assert output_difference(model.train(), grown.train(), example()) < 1e-9


@given(recipes, amounts, st.sampled_from(["preserve", "random", "zero"]))
def test_old_weights_sit_where_the_plan_says(recipe, channels, init):
    model, x = trained(recipe)
    grown = growkit.expand(model, x, channels, init=init)
    plan = history_of(grown).plans[-1].change.tensors
    has_norm = any(isinstance(layer, torch.nn.LayerNorm | torch.nn.RMSNorm) for layer in model.modules())
    for name, old in model.state_dict().items():
        new = grown.state_dict()[name]
        if name in plan:
            assert plan[name].factor == 1 or has_norm, "only a norm across channels rescales weights"
            new, old = old_part(new, plan[name]), plan[name].rescaled(old)
        assert torch.equal(new, old), name


@given(recipes, amounts, exact_inits)
def test_new_channels_are_alive(recipe, channels, init):
    model, x = trained(recipe)
    x = torch.cat([x, example(), example()])
    assert dead_channels(growkit.expand(model, x, channels, init=init), x) == []


@given(recipes)
def test_the_zero_init_is_dead(recipe):
    model, x = trained(recipe)
    assert dead_channels(growkit.expand(model, x, 2, init="zero"), x)


@given(recipes, amounts, amounts, exact_inits)
def test_growing_twice_composes_and_survives_a_file(recipe, first, second, init):
    model, x = trained(recipe)
    twice = growkit.expand(growkit.expand(model, x, first, init=init), x, second, init=init, strict=True)
    assert twice[0].out_channels == 4 + first + second
    assert output_difference(model, twice, example()) < 1e-9
    with tempfile.TemporaryDirectory() as folder:
        growkit.save(twice, Path(folder, "wide.safetensors"))
        loaded = growkit.load(Path(folder, "wide.safetensors"), model=build(recipe))
    assert same_state(loaded.state_dict(), twice.state_dict())
    assert repr(loaded) == repr(twice)
    assert output_difference(twice, loaded, x) == 0


@given(recipes, amounts, exact_inits, st.sampled_from([torch.float64, torch.bfloat16]))
def test_lazy_growth_in_place_gives_the_same_weights(recipe, channels, init, dtype):
    model, x = trained(recipe)
    model, x = model.to(dtype), x.to(dtype)
    usual = growkit.expand(model, x, channels, init=init)
    with patch("growkit.pipeline.growth._LAZY_BYTES", 0), patch("growkit.trace.lazy.LARGE", 10):
        growkit.expand(model, x, channels, init=init, inplace=True)
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), usual.state_dict())
