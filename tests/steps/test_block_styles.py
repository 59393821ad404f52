"""`deepen` on blocks that are kept, called or read in less usual ways."""

import pickle
import sys

import pytest
import torch
import transformers
from branching import outcome
from checks import idle_blocks, output_difference, randomise
from stacks import BLOCKS, HOLDERS, TRAITS
from support import Net
from sweep_transformers import tiny
from torch import nn
from torch.testing import assert_close

import growkit
from growkit.sources.examples import example_for

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(1))


def cycled(table, number):
    return sorted(table)[number % len(table)]


@pytest.mark.parametrize("number", range(len(HOLDERS)), ids=sorted(HOLDERS))
def test_each_style_of_list_with_one_of_block_grows_behind_its_first(number):
    block = cycled(BLOCKS.keys() - {"not residual"}, number)
    stack = {"holder": cycled(HOLDERS, number), "block": block, "n": 3}
    stack["traits"] = [cycled(TRAITS.keys() - {"obscure"}, number)]
    growth = [("Deepen", {"blocks": 2, "where": "even" if stack["holder"] == "read midway" else "the first"})]
    recipe = {"widths": [6, 8, 6], "features": [], "is_used": False, "stack": stack, "growths": [growth]}
    assert outcome(recipe) == "right"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.outer(self.inner(x).tanh())


def listed(forward, count=3, block=Block, **parts):
    return Net(forward, blocks=nn.ModuleList(block() for _ in range(count)), **parts)


def through(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def test_in_a_list_that_runs_backwards_the_end_is_its_front():
    model = listed(lambda m, x: through(reversed(m.blocks), x))
    deep = growkit.deepen(model, X, 2, where="end")
    assert growkit.report(deep).layers == ["blocks.0", "blocks.1"]
    for old, now in zip(model.blocks, deep.blocks[2:], strict=True):
        assert torch.equal(now.outer.weight, old.outer.weight)
    assert not growkit.new_entries(deep)["blocks.2.outer.weight"].any()


def test_a_copy_gets_its_own_last_layer_and_shares_what_else_the_blocks_share():
    model = listed(lambda m, x: through(m.blocks, x))
    for block in model.blocks:
        block.inner, block.outer = model.blocks[0].inner, model.blocks[0].outer
    deep = growkit.deepen(model, X, where="blocks.1")
    first, _, new, last = deep.blocks
    assert new.inner is first.inner and last.outer is first.outer and new.outer is not first.outer
    assert torch.equal(deep(X), model(X))


def test_a_chain_passes_for_the_block_that_it_stands_in_for():
    model = Net(lambda m, x: m.stage2(m.stage1(x)), stage1=Block(), stage2=Block())
    deep = growkit.deepen(model, X, 1)
    assert growkit.report(deep).layers == ["stage2.1"] and deep.stage2.inner is deep.stage2[0].inner
    chain = pickle.loads(pickle.dumps(deep.stage2))
    for block in chain:
        block.mode = "plain"
    chain.mode = "other"
    assert [block.mode for block in chain] == ["other", "other"]
    assert torch.equal(growkit.deepen(deep, X, 2, where="stages")(X), model(X))


@pytest.mark.parametrize("cut", [lambda run: run().detach(), lambda run: torch.no_grad()(run)()])
def test_blocks_that_no_gradient_reaches_are_passed_over(cut):
    teacher = nn.ModuleList([Block(), Block()])
    model = listed(lambda m, x: through(m.blocks, x) - cut(lambda: through(m.teacher, x)), teacher=teacher)
    deep = growkit.deepen(model, X, 2)
    assert (len(deep.blocks), len(deep.teacher)) == (5, 2)
    with pytest.raises(growkit.GrowkitError, match=r"no gradient.*teacher\.1.*blocks=1 and no where="):
        growkit.deepen(model, X, where="teacher.0")


def test_a_model_that_returns_only_labels_can_be_deepened():
    model = listed(lambda m, x: through(m.blocks, x).argmax(1))
    assert len(growkit.deepen(model, X, 1).blocks) == 4


class WithSecret(Block):
    def __init__(self):
        super().__init__()
        self.secret, self.left_over, self.word = nn.Linear(6, 6), nn.Linear(6, 6), ""

    def forward(self, x):
        return super().forward(x) + (self.secret(x) if self.word[::-1] == "nepo" else 0)


def test_a_layer_that_no_path_runs_is_asked_about():
    model = listed(lambda m, x: through(m.blocks, x), block=WithSecret)
    with pytest.raises(growkit.GrowkitError, match=r"method='blocks\.0\.secret'"):
        growkit.deepen(model, X, 1)
    examples = [growkit.Example(X), growkit.Example(X, method="blocks.0.secret")]
    assert len(growkit.deepen(model, examples, 1).blocks) == 4


class WithExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in "abc"
        )

    def forward(self, x):
        return x + self.experts[min(int(x.abs().max()) // 1000, 2)](x)


def test_experts_that_the_example_never_chooses_start_at_zero_too():
    model = listed(lambda m, x: through(m.blocks, x), block=WithExperts)
    deep = growkit.deepen(model, X, 1)
    assert torch.equal(deep(X * 1e4), model(X * 1e4)) and deep.blocks[3].experts[2][0].weight.all()


class WithSkip(Block):
    def __init__(self):
        super().__init__()
        self.skip = nn.Linear(6, 4)

    def forward(self, x):
        return super().forward(x), self.skip(x)


def test_blocks_whose_second_results_are_summed():
    def forward(m, x):
        total = m.start(x)
        for block in m.blocks:
            x, skip = block(x)
            total = total + skip
        return total + m.start(x)

    model = listed(forward, block=WithSkip, start=nn.Linear(6, 4))
    deep = growkit.deepen(model, X, 2, strict=True)
    assert torch.equal(deep(X), model(X)) and idle_blocks(deep, growkit.report(deep).layers, [X]) == []


def test_a_stack_of_all_states_keeps_its_old_entries_but_joined_features_may_not_widen():
    def states(m, x):
        return [x := block(x) for block in m.blocks]

    model = listed(lambda m, x: torch.stack(states(m, x)))
    assert torch.equal(growkit.deepen(model, X, where="blocks.0")(X)[[0, 2, 3]], model(X))
    model = listed(lambda m, x: torch.cat(states(m, x), 1))
    assert growkit.deepen(model, X, 1)(X).shape == model(X).shape


def test_an_example_of_one_block_follows_it_through_a_list_of_steps():
    model = listed(lambda m, x: through(m.blocks, x))
    examples = [growkit.Example(X), growkit.Example(X, method="blocks.2")]
    deep = growkit.grow(model, examples, [growkit.Deepen(where="blocks.0")] * 2)
    assert torch.equal(deep.blocks[4](X), model.blocks[2](X))


def test_the_work_grows_as_the_number_of_blocks():
    def calls(count):
        model, events = listed(lambda m, x: through(m.blocks, x), count), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            growkit.deepen(model, X, count)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(48) < 9 * calls(6)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "BertModel"])
def test_outputs_with_an_entry_for_each_block(name):
    model = tiny(name)
    model.set_attn_implementation("eager")
    model.config.update(
        dict.fromkeys(["output_hidden_states", "output_attentions", "output_router_logits"], True)
    )
    ids = example_for(model).kwargs["input_ids"]
    example = {"input_ids": ids} | ({"labels": ids} if "LM" in name else {})
    old, new = (each(ids) for each in (model, growkit.deepen(model, example, 2, strict=True)))
    key = "logits" if "LM" in name else "last_hidden_state"
    assert_close(new[key], old[key])
    assert_close(new.attentions[::2], old.attentions)


def test_embeddings_with_a_slice_for_each_block_get_slices_for_new_ones(tmp_path):
    sizes = {"vocab_size": 24, "vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 3}
    sizes |= {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "global_head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    config = transformers.Gemma4TextConfig(layer_types=["full_attention"] * 2, **sizes)
    stock = saved_and_opened(transformers.Gemma4ForCausalLM(config), tmp_path, where="model.layers.0")
    new = growkit.new_entries(stock)["model.embed_tokens_per_layer.weight"]
    assert new[0].tolist() == [False] * 3 + [True] * 3 + [False] * 3


def test_post_norm_blocks_keep_their_pattern():
    config = transformers.Blip2QFormerConfig(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=2, intermediate_size=8, encoder_hidden_size=6
    )
    example = {"query_embeds": torch.randn(1, 3, 8), "encoder_hidden_states": torch.randn(1, 2, 6)}
    model = randomise(transformers.Blip2QFormerModel(config), example)
    deep = growkit.deepen(model, example, 3)
    assert [hasattr(layer, "crossattention") for layer in deep.encoder.layer] == [True, False] * 3 + [True]
    assert output_difference(model, deep, example) < 1e-5


def test_cross_attention_that_the_example_leaves_out_starts_at_zero():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=9, is_decoder=True, add_cross_attention=True, **sizes)
    model = randomise(transformers.BertLMHeadModel(config), text := {"input_ids": torch.tensor([[4, 5]])})
    both = text | {"encoder_hidden_states": torch.randn(1, 3, 8)}
    assert output_difference(model, growkit.deepen(model, text, 1), both) < 1e-5


def saved_and_opened(model, tmp_path, **options):
    model = randomise(model.eval(), example := example_for(model))
    growkit.save(deep := growkit.deepen(model, example, **options), tmp_path / "deep")
    stock = type(model).from_pretrained(tmp_path / "deep")
    assert output_difference(model, stock, example.fresh()) < 1e-5
    assert idle_blocks(stock, growkit.report(deep).layers, [example]) == []
    return stock


def test_a_transformer_with_two_streams_and_an_odd_last_block(tmp_path):
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8}
    sizes |= {"joint_attention_dim": 6, "pooled_projection_dim": 6, "in_channels": 2, "out_channels": 2}
    kind = pytest.importorskip("diffusers").SD3Transformer2DModel
    model = kind(sample_size=16, num_layers=2, pos_embed_max_size=8, **sizes)
    assert saved_and_opened(model, tmp_path, blocks=2).config.num_layers == 4


def test_all_stages_of_a_unet_grow_together(tmp_path):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(4, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=6,
        attention_head_dim=2,
    )
    assert saved_and_opened(model, tmp_path, blocks=1).config.layers_per_block == 2
