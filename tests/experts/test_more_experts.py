"""More experts for a model that has some."""

import pytest
import torch
from expert_support import IDS, Small, assert_learns, assert_same, output, shaken, tiny, train
from support import same_state
from torch import nn

import growkit
from growkit import Experts


def with_selection_bias():
    sizes = {
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    }
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    model = tiny(
        "DeepseekV3",
        **sizes,
        **experts,
        moe_intermediate_size=8,
        first_k_dense_replace=1,
        num_key_value_heads=2,
    )
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([0.1, -0.2, 0, 0.05]))
    return model


@pytest.mark.parametrize(
    ("build", "times"),
    [
        (lambda: tiny("Mixtral", num_local_experts=3), 2),
        (lambda: tiny("Olmoe", num_experts=3, num_experts_per_tok=2, num_key_value_heads=2), 3),
        (lambda: shaken(growkit.grow(Small(), IDS, Experts(3))), 2),
    ],
)
def test_with_top_k_in_step_it_is_exact_and_the_copies_part(build, times):
    grown = growkit.grow(model := build(), IDS, Experts(3 * times))
    assert f"to {3 * times} with top-{2 * times}" in str(growkit.report(grown))
    assert_same(grown, model)
    assert_learns(grown)
    routers = [p for name, p in grown.named_parameters() if name.endswith(("router.weight", "gate.weight"))]
    assert all(len(router.unique(dim=0)) == 3 * times for router in routers)


def test_copies_sum_to_the_old_expert_in_bfloat16():
    grown = growkit.grow(model := tiny("Mixtral", num_local_experts=2).bfloat16(), IDS, Experts(4))
    old, new = (each.model.layers[0].mlp.experts.down_proj.double() for each in (model, grown))
    assert (new[:2] + new[2:]).equal(2 * old) and not new[:2].equal(new[2:])


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (Experts(8, top_k=2), "as in 8 with top_k=4"),
        (Experts(4), "as in 8 with top_k=4"),
        (Experts(8, slices=2), "a mixture already"),
        (Experts(8, only="*.0"), "one number of experts for all blocks"),
    ],
)
def test_what_is_not_exact_is_refused_with_what_is(step, text):
    with pytest.raises(growkit.GrowkitError, match=text):
        growkit.grow(tiny("Mixtral", num_local_experts=4), IDS, step)


def test_a_selection_bias_keeps_new_experts_out_until_they_are_admitted(tmp_path):
    model, x = with_selection_bias(), torch.randn(500, 16) * 5
    with pytest.raises(growkit.GrowkitError, match="any larger multiple of 2 is exact with top_k=2"):
        growkit.grow(model, IDS, Experts(7))
    growkit.save(growkit.grow(model, IDS, Experts(6)), tmp_path / "grown")
    grown = type(model).from_pretrained(tmp_path / "grown")
    assert_same(grown, model)
    for share, chosen in ((0, [0, 1, 3, 4]), (1, [0, 1, 2, 3, 4, 5])):
        growkit.admit_experts(grown, share)
        assert grown.model.layers[1].mlp.gate(x)[2].unique().tolist() == chosen
    with pytest.raises(growkit.GrowkitError, match="no experts behind a selection bias"):
        growkit.admit_experts(growkit.grow(Small(), IDS, Experts(2)))


class ListedExperts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.k, self.gate = 2, nn.Linear(width, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 5), nn.GELU(), nn.Linear(5, width)) for _ in range(3)
        )

    def forward(self, x):
        scores, chosen = self.gate(x).topk(self.k)
        result = x.clone()
        for number, expert in enumerate(self.experts):
            *tokens, place = torch.where(chosen == number)
            result[*tokens] += expert(x[*tokens]) * scores.softmax(-1)[*tokens, place, None]
        return result


def test_a_users_list_of_experts_grows_with_its_optimizer_and_is_saved(tmp_path):
    model = shaken(Small(ListedExperts))
    optimizer = train(model)
    grown = growkit.grow(model, IDS, Experts(6), optimizer=optimizer)
    assert_same(grown, model)
    block = grown.blocks[1]
    assert (len(block.experts), block.k, block.gate.out_features) == (6, 4, 6)
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == [id(p) for p in grown.parameters()]
    new = {name for name, mask in growkit.new_entries(grown).items() if mask.all()}
    assert {name.split(".")[3] for name in new} == {"3", "4", "5"} and len(new) == 2 * 3 * 4
    train(grown, optimizer=optimizer)
    assert not block.experts[0][0].weight.equal(block.experts[3][0].weight)
    growkit.save(grown, tmp_path / "grown.safetensors")
    loaded = growkit.load(tmp_path / "grown.safetensors", Small(ListedExperts))
    assert same_state(loaded.state_dict(), grown.state_dict()) and output(loaded).equal(output(grown))
