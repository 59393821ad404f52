"""Recurrent networks, attention, and norms across channels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Net, check_growth, conv, held_groups, images
from torch import nn
from torch.nn.utils import rnn

import growkit


def sequences(width=3):
    return torch.randn(4, 6, width)


def test_bidirectional_lstm_into_layer_norm():
    model = Net(
        lambda m, x: m.head(m.norm(m.lstm(x)[0])),
        lstm=nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
        norm=nn.LayerNorm(10),
        head=nn.Linear(10, 2),
    )
    grown = check_growth(model, sequences())
    assert grown.lstm.hidden_size >= 8
    assert grown.norm.normalized_shape == (2 * grown.lstm.hidden_size,)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers(kind):
    model = Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=kind(3, 5, 2, batch_first=True), head=nn.Linear(5, 2)
    )
    assert check_growth(model, sequences()).rnn.hidden_size == 8


def test_packed_sequences():
    def forward(m, ids, lengths):
        packed = rnn.pack_padded_sequence(m.embed(ids), lengths, batch_first=True, enforce_sorted=False)
        output, last = m.gru(packed)
        return m.head(rnn.pad_packed_sequence(output, batch_first=True)[0].sum(1) + last[-1])

    model = Net(forward, embed=nn.Embedding(11, 4), gru=nn.GRU(4, 5), head=nn.Linear(5, 2))
    grown = check_growth(model, (torch.randint(11, (3, 6)), torch.tensor([4, 6, 2])))
    assert (grown.gru.input_size, grown.gru.hidden_size) == (7, 8)


def test_a_cell_in_a_loop():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return m.head(state[0])

    assert (
        check_growth(Net(forward, cell=nn.LSTMCell(3, 4), head=nn.Linear(4, 2)), sequences()).cell.hidden_size
        == 7
    )


class Attention(nn.Module):
    def __init__(self, width, heads, spelled_out):
        super().__init__()
        self.num_heads, self.spelled_out = heads, spelled_out
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4)
        if self.spelled_out:
            mixed = (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("spelled_out", [False, True])
def test_fused_qkv_gains_whole_heads(spelled_out):
    model = Net(
        lambda m, x: m.head((y := m.embed(x)) + m.attention(m.norm(y))),
        embed=nn.Linear(3, 8),
        norm=nn.LayerNorm(8),
        attention=Attention(8, 2, spelled_out),
        head=nn.Linear(8, 2),
    )
    grown = check_growth(model, sequences())
    assert (grown.attention.num_heads, grown.attention.qkv.weight.shape) == (3, (36, 11))
    assert grown.norm.eps == 1e-5


@pytest.mark.parametrize("memory_width", [8, 5])
def test_multihead_attention_across_two_sequences(memory_width):
    model = Net(
        lambda m, x: m.head(m.attention(m.query(x), y := m.memory(x), y)[0]),
        query=nn.Linear(3, 8),
        memory=nn.Linear(3, memory_width),
        attention=nn.MultiheadAttention(8, 2, kdim=memory_width, vdim=memory_width, batch_first=True),
        head=nn.Linear(8, 2),
    )
    attention = check_growth(model, sequences()).attention
    assert (attention.embed_dim, attention.num_heads, attention.head_dim) == (12, 3, 4)


def encoder(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True, norm_first=norm_first)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    return nn.Sequential(nn.Linear(3, 8), stack, nn.Linear(8, 2))


def test_pre_norm_transformer_encoder():
    assert check_growth(encoder(norm_first=True), sequences())[0].out_features == 12


def test_post_norm_transformer_encoder_grows_its_mlps():
    grown = check_growth(encoder(norm_first=False), sequences(), held=["0"])
    assert grown[1].layers[0].linear1.weight.shape == (15, 8)
    assert "whole multiples" in held_groups(grown)["0"]


@pytest.mark.parametrize("ratio", [2, 3])
def test_post_norm_stream_grows_by_whole_multiples(ratio):
    grown = check_growth(encoder(norm_first=False), sequences(), channels=None, ratio=ratio)
    assert grown[0].out_features == 8 * ratio


class SpelledNorm(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.eps = kind, 1e-2
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        if self.kind == "rms":
            return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        if self.kind == "one plus":
            return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * (1 + self.weight)
        centred = x - x.mean(-1, keepdim=True)
        variance = (
            x.var(-1, unbiased=False, keepdim=True) if self.kind == "var" else (centred**2).mean(-1, True)
        )
        return centred / torch.sqrt(variance + self.eps) * self.weight + self.bias


NORMS = {
    "layer": lambda: nn.LayerNorm(6),
    "built-in rms": lambda: nn.RMSNorm(6),
    **{kind: lambda kind=kind: SpelledNorm(kind, 6) for kind in ("rms", "one plus", "var", "centred")},
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_tied_language_model_with_each_norm(kind):
    def forward(m, ids):
        x = m.embed(ids) + m.positions
        y = m.first(x)
        return F.linear(m.last(x + m.down(F.silu(m.gate(y)) * m.up(y))), m.embed.weight)

    model = Net(
        forward,
        embed=nn.Embedding(13, 6),
        positions=nn.Parameter(torch.randn(5, 6)),
        **{name: NORMS[kind]() for name in ("first", "last")},
        **{name: nn.Linear(6, 9) for name in ("gate", "up")},
        down=nn.Linear(9, 6),
    )
    assert check_growth(model, torch.randint(13, (4, 5))).embed.weight.shape == (13, 9)


def test_class_token_and_layer_scale():
    def forward(m, x):
        x = torch.cat([m.token.expand(len(x), -1, -1), m.patches(x).flatten(2).mT], 1)
        return m.head(m.last(x + m.scale * m.attention(m.first(x)))[:, 0])

    model = Net(
        forward,
        patches=nn.Conv2d(3, 8, 4, 4),
        token=nn.Parameter(torch.randn(1, 1, 8)),
        scale=nn.Parameter(torch.full((8,), 1e-5)),
        **{name: nn.LayerNorm(8) for name in ("first", "last")},
        attention=Attention(8, 2, False),
        head=nn.Linear(8, 2),
    )
    assert check_growth(model, images()).token.shape == (1, 1, 11)


def test_channels_first_layer_norm():
    model = Net(
        lambda m, x: m.head(F.gelu(m.norm(m.stem(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))),
        stem=conv(3, 6),
        norm=nn.LayerNorm(6),
        head=conv(6, 2),
    )
    assert check_growth(model, images()).stem.out_channels == 9


def test_group_norm_gains_whole_groups():
    grown = check_growth(nn.Sequential(conv(3, 8), nn.GroupNorm(4, 8), nn.ReLU(), conv(8, 2)), images())
    assert (grown[1].num_groups, grown[1].num_channels) == (6, 12)


@pytest.mark.parametrize("scale", [lambda m: math.sqrt(m.width), lambda m: m.width**0.5])
def test_a_constant_derived_from_the_width_holds_it(scale):
    model = Net(
        lambda m, ids: m.out(m.hidden((m.embed(ids) * scale(m)).view(-1, m.width)).relu()),
        embed=nn.Embedding(7, 4),
        hidden=nn.Linear(4, 5),
        out=nn.Linear(5, 2),
        width=4,
    )
    assert check_growth(model, torch.randint(7, (4, 5)), held=["embed"]).width == 4


def hidden_dependence():
    """`len` gives a plain number, so no trace can see that the result depends on the width."""
    return Net(
        lambda m, x: m.out(m.b(m.a(x).relu() / len(m.a.bias)).relu()),
        a=nn.Linear(3, 4),
        b=nn.Linear(4, 5),
        out=nn.Linear(5, 2),
    )


def test_a_group_that_fails_verification_is_held_and_the_rest_grows():
    with pytest.warns(UserWarning, match="failed verification: a"):
        grown = check_growth(hidden_dependence(), sequences(), held=["a"], strict=False)
    assert "verification" in held_groups(grown)["a"]
    assert grown.b.weight.shape == (8, 4)


def test_strict_refuses_instead():
    with pytest.raises(growkit.GrowkitError, match="growing a is not exact"):
        growkit.expand(hidden_dependence(), sequences(), 3, strict=True)
