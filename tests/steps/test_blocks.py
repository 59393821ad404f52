"""`deepen`."""

import pytest
import timm
import torch
import torchvision
from checks import idle_parameters, output_difference, randomise
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from support import Net, mlp, same_state
from sweep_transformers import tiny
from torch import nn
from torch.testing import assert_close

import growkit
from growkit.sources.examples import example_for

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self, last=nn.Identity):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(6), *mlp(6, 9, 6), last())

    def forward(self, x):
        return x + self.branch(x)


def stack(count=4, block=Block):
    blocks = nn.Sequential(*(block() for _ in range(count)))
    return Net(
        lambda m, x: m.out(m.blocks(m.stem(x))), stem=nn.Linear(4, 6), blocks=blocks, out=nn.Linear(6, 2)
    )


def sources(old, new):
    """For each block of the deeper model, the old block with its first weights."""
    firsts = [block.branch[1].weight for block in old.blocks]
    return [next(i for i, w in enumerate(firsts) if torch.equal(w, b.branch[1].weight)) for b in new.blocks]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"blocks": 2}, [0, 1, 1, 2, 3, 3]),
        ({"blocks": 1}, [0, 1, 2, 3, 3]),
        ({"blocks": 2, "where": "end"}, [0, 1, 2, 3, 2, 3]),
        ({"blocks": 6, "where": "end"}, [0, 1, 2, 3, 2, 3, 0, 1, 2, 3]),
        ({"where": ["blocks.0", "blocks.2"]}, [0, 0, 1, 2, 2, 3]),
        ({"blocks": 2, "where": "blocks.2"}, [0, 1, 2, 1, 2, 3]),
        ({"blocks": 1, "skip": "blocks.3"}, [0, 1, 2, 2, 3]),
    ],
)
@pytest.mark.parametrize("init", ["preserve", "copy"])
def test_places(options, order, init):
    model = stack()
    deep = growkit.deepen(model, X, init=init, **options)
    assert (sources(model, deep), len(model.blocks)) == (order, 4)
    assert torch.equal(deep(X), model(X)) == (init == "preserve") == ("(exact)" in str(growkit.report(deep)))
    assert idle_parameters(deep, X) == []


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: mlp(4, 6, 2), {"blocks": 1}, "no block list"),
        (lambda: stack(block=lambda: Block(nn.ReLU)), {"blocks": 1}, 'init="copy"'),
        (stack, {}, "how many"),
        (stack, {"blocks": 0}, "at least 1"),
        (stack, {"blocks": 10**9}, "limit"),
        (stack, {"blocks": 1, "where": "middle"}, "blocks.0"),
        (stack, {"blocks": 1, "where": 3}, "where must be text"),
        (stack, {"blocks": 1, "init": "split"}, "preserve, copy"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.deepen(make(), X, **options)


def test_a_loop_over_a_stored_count_follows_and_one_over_a_literal_gets_a_chain():
    def make(count):
        def forward(m, x):
            x = m.stem(x)
            for index in range(count(m)):
                x = m.blocks[index](x)
            return x

        return Net(forward, stem=nn.Linear(4, 6), blocks=nn.ModuleList([Block(), Block()]), num_layers=2)

    assert growkit.deepen(make(lambda m: m.num_layers), X, 3).num_layers == 5
    assert growkit.report(growkit.deepen(make(lambda m: 2), X, 1)).layers == ["blocks.1.1"]


@pytest.mark.parametrize("inplace", [False, True])
def test_the_optimizer_and_an_average_follow_blocks_that_move(inplace):
    model = stack()
    optimizer = torch.optim.Adam(model.parameters())
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    before = model(X)
    before.sum().backward()
    optimizer.step()
    moment = optimizer.state[model.blocks[3].branch[1].weight]["exp_avg"]
    deep = growkit.deepen(model, X, where="blocks.0", optimizer=optimizer, inplace=inplace)
    assert optimizer.state[deep.blocks[4].branch[1].weight]["exp_avg"] is moment
    assert set(optimizer.param_groups[0]["params"]) == set(deep.parameters())
    deep.load_state_dict(growkit.carry(deep, average, "weights"))
    assert_close(deep(X), before)


def test_a_chain_of_growths_reloads(tmp_path):
    model = stack()
    grown = growkit.deepen(growkit.expand(growkit.deepen(model, X, 2), X, 2), X, 1, where="blocks.0")
    growkit.save(grown, tmp_path / "deep.safetensors")
    loaded = growkit.load(tmp_path / "deep.safetensors", stack())
    assert same_state(loaded.state_dict(), grown.state_dict())
    assert_close(loaded(X), model(X))


def test_a_resnet_by_stage(tmp_path):
    x = torch.randn(2, 3, 32, 32)
    model = randomise(torchvision.models.resnet18(), x)
    deep = growkit.deepen(model, x, 1, where="stages")
    assert [len(getattr(deep, f"layer{stage}")) for stage in range(1, 5)] == [3] * 4
    assert not deep.layer2[2].bn2.weight.any() and deep.layer2[2].conv2.weight.all()
    growkit.save(deep, tmp_path / "deep.safetensors")
    assert output_difference(model, growkit.load(tmp_path / "deep.safetensors"), x) == 0


def test_timms_feature_info_follows():
    model, x = timm.create_model("test_vit").eval(), torch.randn(1, 3, 160, 160)
    deep = growkit.deepen(model, x, 2)
    assert [entry["module"] for entry in deep.feature_info] == [
        f"blocks.{i}" for i in range(len(deep.blocks))
    ]


def trained(name):
    model = tiny(name)
    return randomise(model, example := example_for(model)), example


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_stock_transformers_generates_the_same_with_its_cache(name, tmp_path):
    model, example = trained(name)
    model.generation_config.decoder_start_token_id = 1
    deep = growkit.deepen(model, example, 3)
    growkit.save(deep, tmp_path / "deep")
    ids, stock = example.kwargs["input_ids"][:, :-1], type(model).from_pretrained(tmp_path / "deep")
    texts = [each.generate(ids, max_new_tokens=6, do_sample=False).tolist() for each in (model, deep, stock)]
    assert texts[0] == texts[1] == texts[2]
    assert stock.num_parameters() == deep.num_parameters() > model.num_parameters()
    growkit.save(deep, tmp_path / "deep.safetensors")
    assert output_difference(model, growkit.load(tmp_path / "deep.safetensors"), example) == 0


def test_post_norm_blocks_are_exact_too():
    model, example = trained("BertForMaskedLM")
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    deep = growkit.deepen(model, example, 3)
    assert output_difference(model, deep, example.fresh()) < 1e-5
    deep.load_state_dict(growkit.carry(deep, average, "weights"))
    assert output_difference(model, deep, example) < 1e-5
    assert idle_parameters(deep, example) == []


@pytest.mark.parametrize("shard", ["100KB", "1GB"])
def test_the_command_deepens_and_widens_at_once(shard, tmp_path):
    model, example = trained("Qwen2ForCausalLM")
    model.save_pretrained(tmp_path / "old", max_shard_size=shard)
    arguments = ["expand", str(tmp_path / "old"), "--blocks", "2", "-n", "8", "-o", str(tmp_path / "new")]
    done = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert "Added 2 block(s)" in done.output and "into memory" not in done.output
    grown = type(model).from_pretrained(tmp_path / "new")
    assert (len(grown.config.layer_types), grown.config.intermediate_size) == (4, 88)
    assert output_difference(model, grown, example) < 1e-5
    new = growkit.new_entries(grown)
    assert new["model.layers.1.mlp.up_proj.weight"].all()
    assert sum(int((~mask).sum()) for mask in new.values()) == model.num_parameters()


def branch():
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))


class Loop(nn.Module):
    def __init__(self, make, step):
        super().__init__()
        self.stem, self.layers = nn.Linear(4, 6), nn.ModuleList(make() for _ in range(3))
        self.head, self.step = nn.Linear(6, 2), step

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = self.step(layer, x)
        return self.head(x)


def two_halves(layer, x):
    first, second = layer
    x = first(x) + x
    return x + 0.5 * second(x)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (branch, lambda layer, x: x + nn.functional.dropout(layer(x), 0.1, layer.training)),
        (lambda: nn.ModuleList([branch(), branch()]), two_halves),
        (
            lambda: nn.ModuleDict({"norm": nn.LayerNorm(6), "mlp": branch()}),
            lambda layer, x: x + layer["mlp"](layer["norm"](x)),
        ),
    ],
    ids=["sum in the loop", "pairs", "dictionaries"],
)
def test_blocks_whose_residual_sum_is_in_the_loop(make, step, tmp_path):
    model = randomise(Loop(make, step), x := torch.randn(5, 4))
    growkit.save(deep := growkit.deepen(model, x, 2), tmp_path / "deep.safetensors")
    assert len(deep.layers) == 5 and idle_parameters(deep, x) == []
    assert (
        output_difference(model, growkit.load(tmp_path / "deep.safetensors", model), torch.randn(3, 4)) == 0
    )


class Zipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.n, self.norms = 3, 3, nn.ModuleList(nn.LayerNorm(6) for _ in range(3))
        self.first, self.second = (nn.ModuleList(branch() for _ in range(3)) for _ in range(2))

    def forward(self, x):
        for index in range(self.n):
            x = x + self.first[index](self.norms[index](x))
            x = x + self.second[index](x)
        return x


def test_lists_that_one_loop_takes_from_grow_together(tmp_path):
    model = randomise(Zipped(), x := torch.randn(5, 6))
    growkit.save(deep := growkit.deepen(model, x, 2), tmp_path / "deep.safetensors")
    assert deep.n == len(deep.norms) == len(deep.first) == len(deep.second) == 5 and deep.classes == 3
    assert (
        output_difference(model, growkit.load(tmp_path / "deep.safetensors", model), torch.randn(3, 6)) == 0
    )
    assert idle_parameters(deep, x) == []


@pytest.mark.parametrize("strategy", ["blocks", "lateral", "depth"])
def test_the_optimizers_state_loads_into_a_new_one_for_the_grown_model(strategy):
    model, x = Loop(branch, lambda layer, x: x + layer(x)), torch.randn(5, 4)
    optimizer = torch.optim.Adam(model.named_parameters())
    if strategy == "blocks":
        grown = growkit.deepen(model, x, 2, optimizer=optimizer)
    else:
        grown = growkit.expand(model, x, strategy=strategy, optimizer=optimizer)
    (group,) = optimizer.param_groups
    assert dict(zip(group["param_names"], group["params"], strict=True)) == dict(grown.named_parameters())
    assert list(map(id, group["params"])) == list(map(id, grown.parameters()))


def test_copies_of_frozen_blocks_learn():
    model = Loop(branch, lambda layer, x: x + layer(x)).requires_grad_(False)
    deep = growkit.deepen(model, torch.randn(5, 4), 1)
    assert [p.requires_grad for p in deep.parameters()] == [
        m.all() for m in growkit.new_entries(deep).values()
    ]


def test_a_new_block_takes_over_the_optimizer_scale_of_its_own_source():
    layers = (nn.TransformerEncoderLayer(8, 2, 8, 0, norm_first=True) for _ in range(2))
    model, x = nn.Sequential(*layers), torch.randn(3, 2, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).square().mean().backward()
    optimizer.step()
    states = [
        optimizer.state[block.linear1.weight] for block in growkit.deepen(model, x, 2, optimizer=optimizer)
    ]
    for source, copy in (states[:2], states[2:]):
        assert torch.equal(copy["exp_avg_sq"], source["exp_avg_sq"])
        assert source["exp_avg"].any() and not copy["exp_avg"].any()
    assert not torch.equal(states[1]["exp_avg_sq"], states[3]["exp_avg_sq"])
