"""A widened model is exact under the eps that its own constructor gives it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from checks import output_difference, randomise
from support import Net, check_growth, held_groups, mlp
from torch import nn

import growkit

IDS = torch.arange(20).view(4, 5) % 9
# Large, so that a norm with the wrong eps is far off.
EPS = 0.1


def centred(x):
    return x - x.mean(-1, keepdim=True)


NORMS = {
    "one call": lambda m, x: F.layer_norm(x, m.gain.shape, m.gain, None, EPS),
    "root mean square": lambda m, x: m.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)),
    "gain first": lambda m, x: m.gain * x * torch.rsqrt((x * x).mean(-1, keepdim=True) + EPS),
    "gain plus one": lambda m, x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * (1 + m.gain),
    "variance": lambda m, x: m.gain * (centred(x) / torch.sqrt(x.var(-1, keepdim=True) + EPS)),
    "deviation": lambda m, x: m.gain * centred(x) / (x.std(-1, keepdim=True) + EPS),
}


@pytest.mark.parametrize("tied", [False, True], ids=["own head", "tied head"])
@pytest.mark.parametrize("kind", NORMS)
def test_a_stream_grows_though_its_eps_is_a_literal(kind, tied):
    def forward(m, ids):
        x = m.embed(ids)
        return m.head(m.last(x + m.after(m.block(m.first(x)))))

    norms = {name: Net(NORMS[kind], gain=nn.Parameter(torch.rand(6))) for name in ("first", "after", "last")}
    if kind not in ("root mean square", "gain plus one"):
        norms["after"] = nn.Identity()
    layers = {"embed": nn.Embedding(9, 6), "block": mlp(6, 12, 6), "head": nn.Linear(6, 9, bias=False)}
    model = Net(forward, **norms, **layers)
    if tied:
        model.head.weight = model.embed.weight
    assert check_growth(model, IDS).embed.embedding_dim == 9


class Tagger(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(9, width), mlp(width, 7, width), nn.Linear(width, 3)
        self.first, self.last = norm(width, eps=EPS), norm(width, eps=EPS)
        self.register_buffer("positions", torch.randn(5, width))

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        return self.head(self.last(x + self.block(self.first(x))))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("added", [4, 6])
def test_the_weights_alone_rebuild_a_wider_model(norm, added):
    model = randomise(Tagger(6, norm), IDS)
    grown = growkit.expand(model, IDS, channels=added, only="embed")
    rebuilt = Tagger(6 + added, norm)
    rebuilt.load_state_dict(grown.state_dict())
    assert output_difference(model, rebuilt, IDS) < 1e-5
    # At a whole multiple the channels are copied, which rounds nothing.
    assert torch.equal(grown.embed.weight[:, :6], model.embed.weight) == (added == 6)


def test_norms_that_share_a_configs_eps_keep_it_if_only_some_widen():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Qwen3Config(
        vocab_size=9, num_attention_heads=2, num_key_value_heads=1, rms_norm_eps=1e-3, **sizes
    )
    model = randomise(transformers.Qwen3ForCausalLM(config), IDS)
    grown = growkit.expand(model, IDS, channels=8)
    rebuilt = type(model)(grown.config)
    rebuilt.load_state_dict(grown.state_dict())
    assert grown.config.hidden_size == 24 and output_difference(model, rebuilt, IDS) < 1e-5


def beside_an_input(norm):
    """No weight can scale this stream, since the model's input is part of it."""
    layers = {"body": mlp(3, 5, 6), "norm": norm, "head": nn.Linear(9, 2)}
    return Net(lambda m, x: m.head(m.norm(torch.cat([x, m.body(x)], -1))), **layers)


def test_a_literal_eps_that_holds_a_stream_is_named():
    model = beside_an_input(Net(NORMS["root mean square"], gain=nn.Parameter(torch.ones(9))))
    grown = growkit.expand(model, torch.randn(4, 3), channels=2)
    assert "eps that is a literal" in held_groups(grown)["body.2"]


def test_an_eps_that_no_config_states_changes_only_on_request(tmp_path):
    model, x = beside_an_input(nn.RMSNorm(9, EPS)), torch.randn(4, 3)
    assert growkit.expand(model, x, channels=2).norm.eps == EPS
    growkit.save(grown := growkit.expand(model, x, channels=2, native=False), tmp_path / "m.safetensors")
    assert "norm.eps" in str(growkit.report(grown))
    assert output_difference(model, growkit.load(tmp_path / "m.safetensors", model), x) < 1e-5


def test_a_stock_model_changes_an_eps_rather_than_hold_its_stream():
    model, x = beside_an_input(nn.RMSNorm(9, EPS)), torch.randn(4, 3)
    model.__class__ = type("Stock", (type(model),), {"__module__": "timm.models.stock"})
    assert growkit.expand(model, x, channels=2).norm.eps < EPS
