"""growkit's mixture layers: where they go, what they compute, and what they work with."""

import copy
import pickle
import threading
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from expert_support import IDS, Block, Small, assert_learns, assert_same, output, shaken, tiny, train
from support import Net, same_state
from torch import nn
from torch.utils.checkpoint import checkpoint

import growkit
from growkit import Experts
from growkit.mixture.grouped import grouped_linear

pytestmark = pytest.mark.filterwarnings("ignore:the config of")
IMAGES = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PADDED = {
    "src": IMAGES[0, :, :7, :8],
    "src_key_padding_mask": torch.arange(7) > torch.tensor([[3], [6], [5]]),
}
vit = partial(timm.create_model, "vit_tiny_patch16_224", img_size=32, depth=1, embed_dim=12, num_classes=4)
MODELS = {
    "own code": (Small, IDS, 2),
    "vit": (vit, IMAGES, 1),
    "joint gate": (partial(vit, mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU), IMAGES, 1),
    "convnext": (
        partial(timm.create_model, "convnext_atto", depths=[1] * 4, dims=[8] * 4),
        IMAGES.repeat(1, 1, 2, 2),
        4,
    ),
    "torch's encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2),
        PADDED,
        2,
    ),
    "gpt-2": (partial(tiny, "GPT2", "LMHeadModel"), IDS, 2),
    "bert": (partial(tiny, "Bert", "Model"), IDS, 2),
}


@pytest.mark.parametrize(
    ("name", "slices"),
    [
        (name, 1 + number % 2)
        for number, name in enumerate(
            ["vit", "joint gate", "bert", "gpt-2", "convnext", "own code", "torch's encoder"]
        )
    ],
)
def test_each_branch_becomes_an_exact_mixture_that_learns(name, slices):
    build, x, count = MODELS[name]
    model = shaken(build())
    before = copy.deepcopy(model.state_dict())
    grown = growkit.grow(model, x, Experts(4, top_k=2, slices=slices, strict=True))
    assert type(grown) is type(model) and same_state(model.state_dict(), before)
    assert len(growkit.report(grown).expert_shares) == count
    with torch.no_grad():
        assert_same(grown, model, x)
    assert_learns(grown, x)


def test_experts_that_differ_are_weighted_as_the_router_says():
    grown = shaken(growkit.grow(Small().eval(), IDS, Experts(5, top_k=3)))
    up, down, x = grown.blocks[0].up, grown.blocks[0].down, torch.randn(4, 6, 8)
    each = [
        F.linear(F.linear(x, up.weight[i], up.bias[i]).relu(), down.weight[i], down.bias[i]) for i in range(5)
    ]
    logits = x @ up.router.weight.T
    weights = logits.masked_fill(logits < logits.topk(3).values[..., -1:], -torch.inf).softmax(-1)
    torch.testing.assert_close(down(up(x).relu()), (torch.stack(each, -1) * weights.unsqueeze(-2)).sum(-1))
    torch.testing.assert_close(down(up(x[0, 0]).relu()), down(up(x).relu())[0, 0])
    assert down(up(x[:0])).shape == (0, 6, 8)


def test_the_grouped_layer_has_the_right_gradients_with_an_idle_expert():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 3), (3, 2, 3), (3, 2)]
    ]
    assert torch.autograd.gradcheck(grouped_linear, (*inputs, torch.tensor([2, 0, 3])))


def test_a_router_with_top_1_is_exact_and_gets_gradient():
    grown = growkit.grow(model := shaken(Small()), IDS, Experts(3, top_k=1))
    assert_same(grown, model)
    output(grown).square().sum().backward()
    assert grown.blocks[0].up.router.weight.grad.abs().min() > 0


def test_only_and_skip_choose_branches_and_a_head_gets_experts_only_by_name():
    def mixtures(**patterns):
        return list(growkit.report(growkit.grow(Small(), IDS, Experts(2, **patterns))).expert_shares)

    assert mixtures(only="blocks.1") == mixtures(skip="*.0") == ["blocks.1.up.router"]
    assert mixtures(only="head") == ["head.0.router"]
    with pytest.raises(growkit.GrowkitError, match="leave no feed-forward branch"):
        mixtures(only="embed")


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(x)),
        lambda m, x: m.b(m.a(x).relu().cumsum(0)),
        lambda m, x: m.b(hidden := m.a(x).relu()) + hidden,
        lambda m, x: m.b(m.a(x).relu()) + x @ m.a.weight,
    ],
)
def test_what_is_no_feed_forward_branch_is_refused(function):
    with pytest.raises(growkit.GrowkitError, match="no feed-forward branch"):
        growkit.grow(Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(5, 4), Experts(2))


class Interleaved(Block):
    def __init__(self, width):
        super().__init__(width)
        self.up = nn.Linear(width, 6 * width)

    def forward(self, x):
        hidden = self.up(x)
        return x + self.down(hidden[..., ::2].sigmoid() * hidden[..., 1::2])


def test_a_branch_that_fails_verification_stays_dense_unless_strict():
    model = Small()
    model.blocks[0] = Interleaved(8)
    grown = growkit.grow(shaken(model), IDS, Experts(4, slices=2))
    assert_same(grown, model)
    assert type(grown.blocks[0].up) is nn.Linear and "blocks.0.down stay dense" in str(growkit.report(grown))
    with pytest.raises(growkit.GrowkitError, match="not exact"):
        growkit.grow(model, IDS, Experts(4, slices=2, strict=True), inplace=True)
    assert type(model.blocks[1].up) is nn.Linear


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"top_k": 9}, "top_k must be at most experts"),
        ({"slices": 3}, "experts must be a multiple of slices"),
        ({"slices": 4, "top_k": 2}, "top_k must be a multiple of slices"),
        ({"init": "noise"}, "unknown init"),
        ({"experts": 10, "slices": 5}, "24 hidden units"),
    ],
)
def test_counts_that_cannot_be_exact_are_refused(options, text):
    with pytest.raises(growkit.GrowkitError, match=text):
        growkit.grow(Small(), IDS, Experts(**{"experts": 8} | options))


def test_redrawing_changes_the_same_half_of_the_units_in_both_layers_and_says_so():
    grown = growkit.grow(model := shaken(Small()), IDS, Experts(3, init="redraw"))
    old, new, report = model.blocks[0], grown.blocks[0], growkit.report(grown)
    rows, columns = (new.up.weight != old.up.weight).any(2), (new.down.weight != old.down.weight).any(1)
    assert rows.equal(columns) and rows.sum(1).tolist() == [0, 12, 12] and not rows[1].equal(rows[2])
    assert not report.is_exact and report.difference > 1e-3 and "not exact" in str(report)


def test_the_report_counts_active_parameters_and_tokens():
    model = Small()
    grown = growkit.grow(model, IDS, [Experts(4, top_k=2), growkit.Deepen(1, where="blocks.0")])
    report, block = growkit.report(grown), sum(p.numel() for p in model.blocks[0].parameters())
    branch, router = 8 * 24 * 2 + 24 + 8, 4 * 8
    assert report.parameters_after == report.parameters_before + block + 3 * (3 * branch + router)
    assert report.active_parameters == report.parameters_after - 3 * 2 * branch
    seen = []
    grown.blocks[2].up.router.register_forward_hook(lambda module, args, result: seen.append(result[2]))
    grown.eval()(IDS)
    assert report.expert_shares["blocks.2.up.router"] == pytest.approx((seen[0] / IDS.numel()).tolist())


def test_the_balancing_loss_evens_out_a_router():
    grown = growkit.grow(Small().eval(), IDS, Experts(4, top_k=1, only="blocks.0"))
    with pytest.raises(growkit.GrowkitError, match="run the model first"):
        growkit.balancing_loss(grown)
    router = grown.blocks[0].up.router
    grown.blocks[0].norm.bias.data.fill_(1)
    router.weight.data[0] = 0.5
    optimizer, losses = torch.optim.Adam(router.parameters(), 0.05), []
    for _ in range(20):
        grown(IDS)
        optimizer.zero_grad()
        losses.append(growkit.balancing_loss(grown))
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 3.5 and min(losses) < 1.2
    assert same_state(pickle.loads(pickle.dumps(grown)).state_dict(), copy.deepcopy(grown).state_dict())


def test_checkpointing_gives_the_same_gradients_or_a_refusal():
    block, x = (
        shaken(growkit.grow(Small(), IDS, Experts(4))).blocks[0],
        torch.randn(2, 5, 8, requires_grad=True),
    )
    found = [
        torch.autograd.grad(run(x).sum() + growkit.balancing_loss(block), list(block.parameters()))
        for run in (block, partial(checkpoint, block, use_reentrant=False))
    ]
    torch.testing.assert_close(*found)
    checkpoint(block.train(), x, use_reentrant=True)
    with pytest.raises(growkit.GrowkitError, match="use_reentrant=False"):
        growkit.balancing_loss(block)


def test_it_compiles_to_one_graph_whatever_the_routing():
    block = shaken(growkit.grow(Small(), IDS, Experts(4))).blocks[0]
    branch = nn.Sequential(block.up, nn.GELU(), block.down)
    compiled = torch.compile(branch, backend="aot_eager", fullgraph=True)
    for stance, x in zip(("default", "fail_on_recompile"), torch.randn(2, 3, 5, 8), strict=True):
        with torch.compiler.set_stance(stance):
            found = [
                torch.autograd.grad(
                    run(x).square().sum() + growkit.balancing_loss(run), list(branch.parameters())
                )
                for run in (compiled, branch)
            ]
        torch.testing.assert_close(*found)


def test_under_autocast_slices_stay_together():
    grown = growkit.grow(model := shaken(Small()), IDS, Experts(16, slices=2))
    x = torch.randn(2000, 8)
    with torch.autocast("cpu", torch.bfloat16):
        old, new = (each.blocks[0].down(each.blocks[0].up(x).relu()) for each in (model, grown))
    assert new.dtype == torch.bfloat16 and (new - old).abs().max() < 0.02 * old.abs().max()


def test_another_thread_may_call_the_model_in_the_middle_of_a_branch():
    block, (x, other) = shaken(growkit.grow(Small(), IDS, Experts(4))).blocks[0], torch.randn(2, 3, 5, 8)
    expected, hidden = block.down(block.up(x)), block.up(x)
    (thread := threading.Thread(target=block, args=(other,))).start()
    thread.join()
    assert block.down(hidden).equal(expected)


@pytest.mark.parametrize("build", [Small, vit, partial(tiny, "Olmo")])
def test_it_is_saved_and_loaded_after_other_steps_and_training(build, tmp_path):
    x = IMAGES if build is vit else IDS
    grown = growkit.grow(build().eval(), x, [growkit.Widen(4), Experts(4, slices=2), growkit.Deepen(1)])
    train(grown, x, steps=1)
    growkit.save(grown, tmp_path / "grown")
    loaded = growkit.load(tmp_path / "grown", Small() if build is Small else None)
    assert output(loaded, x).equal(output(grown, x))
    assert same_state(growkit.new_entries(loaded), growkit.new_entries(grown))
