"""The optimizer, averages, new entries and freezing follow the weights into their experts."""

import copy

import pytest
import torch
from expert_support import IDS, Small, assert_same, shaken, tiny, train
from torch.optim.swa_utils import AveragedModel

import growkit
from growkit import Deepen, Experts, Widen


def test_each_expert_gets_its_slice_of_adams_state_and_the_groups_are_those_of_a_new_optimizer():
    def optimizer_for(model):
        named = list(model.named_parameters())
        return torch.optim.AdamW(
            [{"params": [(n, p) for n, p in named if ("norm" in n) == is_norm]} for is_norm in (0, 1)]
        )

    model = tiny("Phi3")
    optimizer = train(model, optimizer=optimizer_for(model))
    old = model.model.layers[0]
    joint, down, attention = (
        optimizer.state[layer.weight]
        for layer in (old.mlp.gate_up_proj, old.mlp.down_proj, old.self_attn.qkv_proj)
    )
    grown = growkit.grow(model, IDS, Experts(4, slices=2), optimizer=optimizer)
    new = grown.model.layers[0]
    for key in ("exp_avg", "exp_avg_sq"):
        assert optimizer.state[new.mlp.experts.gate_up_proj][key][3].equal(
            torch.cat([joint[key][16:32], joint[key][48:]])
        )
        assert optimizer.state[new.mlp.experts.down_proj][key][2].equal(down[key][:, :16])
        assert optimizer.state[new.self_attn.k_proj.weight][key].equal(attention[key][16:24])
    for group, fresh in zip(optimizer.param_groups, optimizer_for(grown).param_groups, strict=True):
        assert group["param_names"] == fresh["param_names"]
        assert list(map(id, group["params"])) == list(map(id, fresh["params"]))
    train(grown, optimizer=optimizer, steps=1)
    assert len(optimizer.state) == len(list(grown.parameters()))
    assert optimizer.state[new.mlp.experts.down_proj]["step"] == 4


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon])
def test_an_optimizer_that_cannot_follow_is_refused_before_anything_changes(kind):
    model = Small()
    optimizer = train(model, optimizer=kind([p for p in model.parameters() if p.ndim == 2]), steps=1)
    with pytest.raises(growkit.GrowkitError, match="make a new optimizer"):
        growkit.grow(model, IDS, Experts(2), optimizer=optimizer, inplace=True)
    assert model.blocks[0].up.weight.ndim == 2


LISTS = {
    "alone": (Small, [Experts(3)]),
    "last": (Small, [Deepen(1), Widen(8), Experts(4, slices=2)]),
    "first": (Small, [Experts(4, slices=2), Deepen(1), Widen(8)]),
    "stock": (
        lambda: tiny("Gemma", head_dim=8, tie_word_embeddings=False),
        [Widen(16), Experts(4, slices=2), Deepen(1)],
    ),
}


@pytest.mark.parametrize("name", LISTS)
def test_in_a_list_the_new_entries_are_what_was_added_and_averages_keep_their_function(name):
    build, steps = LISTS[name]
    model = shaken(build())
    optimizer, average = train(model, steps=1), AveragedModel(shaken(copy.deepcopy(model)))
    before, ones = copy.deepcopy(average.module), {n: torch.ones_like(p) for n, p in model.named_parameters()}
    grown = growkit.grow(model, IDS, steps, optimizer=optimizer)
    assert_same(grown, model)
    assert_same(growkit.carry(grown, average).module, before)
    masks, carried = growkit.new_entries(grown), growkit.carry(grown, ones)
    assert sum(int((~mask).sum()) for mask in masks.values()) == sum(p.numel() for p in model.parameters())
    assert carried.keys() == masks.keys() and all((carried[key] == 0).equal(masks[key]) for key in masks)

    weights = {key: parameter.detach().clone() for key, parameter in grown.named_parameters()}
    growkit.freeze_old(grown, optimizer)
    train(grown, optimizer=optimizer)
    moved = {key: parameter != weights[key] for key, parameter in grown.named_parameters()}
    assert not any((moved[key] & ~masks[key]).any() for key in masks)
    assert all(moved[key].any() for key in masks if weights[key].ndim == 3)


def test_tensors_that_were_joined_are_carried_only_together():
    grown = growkit.grow(tiny("Llama"), IDS, Experts(2))
    with pytest.raises(growkit.GrowkitError, match=r"joined model\.layers\.0\.mlp\.up_proj\.weight"):
        growkit.carry(grown, {"model.layers.0.mlp.gate_proj.weight": torch.ones(32, 16)})
